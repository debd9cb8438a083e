"""The types that streamq decodes and copies, but does not encode."""

from collections.abc import Callable, Sequence

import numpy as np

from streamq.codecs.ggml.codec import GgmlCodec
from streamq.containers.dtypes import Bytes, Floats, widen

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _unit(blocks: Bytes, first: int, dtype: str = "<f2") -> Floats:
    size = np.dtype(dtype).itemsize
    return blocks[:, first : first + size].copy().view(dtype).astype(np.float32)


def _fields(codes: Bytes, bits: int, stride: int) -> Bytes:
    """The lowest `bits` of `stride` bytes, then their next bits, and so on through the block."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = codes.reshape(len(codes), -1, 1, stride) >> shifts & 2**bits - 1
    return fields.reshape(len(codes), -1)


def _trits(codes: Bytes, count: int) -> Bytes:
    """A byte is a fraction in base 3. The first digits of all come before the second."""
    shifted = codes[:, None] * (3 ** np.arange(count, dtype=np.uint8))[:, None]
    return (shifted.astype(np.uint16) * 3 >> 8).reshape(len(codes), -1).astype(np.uint8)


def _ternary(codes: Bytes, unit: Floats) -> Floats:
    return (codes.astype(np.float32) - 1) * unit


def _tq1(blocks: Bytes) -> Floats:
    runs = _trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)
    return _ternary(np.concatenate(runs, axis=1), _unit(blocks, 52))


def _nvfp4(blocks: Bytes) -> Floats:
    exponents = blocks[:, :4].copy()
    unsigned = widen((exponents & np.uint8(0x7F)).ravel(), "F8_E4M3").reshape(-1, 4)
    scales = np.where(exponents == 0x7F, 0, unsigned)
    scales[exponents == 0xFF] = 480  # It has no sign, and ggml takes only one pattern for NaN.
    values: Floats = _E2M1[_fields(blocks[:, 4:], 4, 8)] * scales.repeat(16, axis=1)
    return values


_DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "F8_E4M3": lambda blocks: widen(blocks.ravel(), "F8_E4M3"),
    "NVFP4": _nvfp4,
    "Q1_0": lambda blocks: _ternary(2 * _fields(blocks[:, 2:], 1, 1), _unit(blocks, 0)),
    "Q2_0": lambda blocks: _ternary(_fields(blocks[:, 2:], 2, 1), _unit(blocks, 0)),
    "Q8_1": lambda blocks: blocks[:, 4:].view(np.int8) * _unit(blocks, 0),
    "Q8_K": lambda blocks: blocks[:, 4:260].view(np.int8) * _unit(blocks, 0, "<f4"),
    "TQ1_0": _tq1,
    "TQ2_0": lambda blocks: _ternary(_fields(blocks[:, :64], 2, 32), _unit(blocks, 64)),
}


class ReadOnlyCodec(GgmlCodec):
    version = 1
    encodes = False

    @property
    def quantizes(self) -> bool:
        return True

    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats:
        with np.errstate(all="ignore"):  # The caller finds what is not finite.
            return _DECODERS[self.type_name](parts[0].reshape(-1, self.block_bytes)).ravel()

    def _run_encoder(
        self, data: Bytes, dtype: str, out: Bytes, importance: Floats | None
    ) -> list[tuple[float, float]]:
        raise ValueError(f"{self.name} has no encoder")


READ_ONLY = {name: ReadOnlyCodec(name) for name in _DECODERS}
