"""What the codecs of ggml's types share, and the types that are plain floats."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from streamq.codecs.codec import (
    Codec,
    ErrorSums,
    Part,
    measure_error,
    refuse_non_finite,
    refuse_overflow,
)
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.search import check_importance
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, Shape, widen
from streamq.containers.ggml_types import GGML_TYPES, TYPE_IDS

_RUN = 2**16  # Values decoded at once for a closer look.
CASTS = ("F32", "F16", "BF16")


class GgmlCodec(Codec):
    def __init__(self, type_name: str) -> None:
        self.name = f"ggml-{type_name.lower()}"
        self.type_name = type_name
        self.type_id = TYPE_IDS[type_name]
        _, self.block, self.block_bytes = GGML_TYPES[self.type_id]
        self.description = (
            f"ggml's {type_name}, type {self.type_id}. Along the last axis, every "
            f"{self.block_bytes} bytes are a block of {self.block} values. "
            f"gguf.dequantize(part, gguf.GGMLQuantizationType.{type_name}) decodes it."
        )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        return (Part("", "U8", (*rows, columns // self.block * self.block_bytes)),)

    @abstractmethod
    def _run_encoder(
        self, data: Bytes, dtype: str, out: Bytes, importance: Floats | None
    ) -> list[tuple[float, float]]:
        """The error sums of each call of a kernel."""

    @abstractmethod
    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats: ...

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        return self._encode(data, dtype, parts, None)

    def encode_weighted(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        """As `encode`, for whole rows, sparing the columns with the most `importance`.

        The sums are not weighted. Importance that is all zero counts as none.
        """
        check_importance(importance, data.size // ITEM_SIZES[dtype], self.block)
        is_used = importance.any() and self.takes_importance
        return self._encode(data, dtype, parts, importance if is_used else None)

    def _encode(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats | None
    ) -> ErrorSums:
        blocks, rest = divmod(data.size, self.block * ITEM_SIZES[dtype])
        size = blocks * self.block_bytes
        if rest or [part.size for part in parts] != [size]:  # Kernels trust their arguments.
            raise ValueError(f"{self.name} needs whole blocks, and one part of {size} bytes")
        runs = self._run_encoder(data, dtype, parts[0], importance)
        sums = ErrorSums(*map(sum, zip(*runs, strict=True)))
        # Any NaN or infinity, in a value or in a scale, reaches the sums.
        return sums if math.isfinite(sum(sums)) else self._look_closer(data, dtype, parts[0])

    def _look_closer(self, data: Bytes, dtype: str, out: Bytes) -> ErrorSums:
        """Find the value at fault. There is none if only the float32 sums overflowed."""
        refuse_non_finite(data, dtype)
        sources = data.reshape(-1, self.block * ITEM_SIZES[dtype])
        blocks, step = out.reshape(-1, self.block_bytes), _RUN // self.block
        runs = []
        for first in range(0, len(blocks), step):
            decoded = self.decode([blocks[first : first + step].ravel()], dtype)
            refuse_overflow(data, dtype, self.block, decoded, first)
            runs.append(measure_error(sources[first : first + step].ravel(), dtype, decoded))
        return ErrorSums(*map(sum, zip(*runs, strict=True)))


def whole_tiles(
    source: Bytes, out: Bytes, blocks: int, tile: int
) -> Iterator[tuple[int, Bytes, Bytes]]:
    """Each run's first block, source and output. A run of under `tile` blocks is a padded copy."""
    if not blocks:
        return
    source_size, out_size = source.size // blocks, out.size // blocks
    whole = blocks - blocks % tile
    if whole:
        yield 0, source[: whole * source_size], out[: whole * out_size]
    if rest := blocks - whole:
        padded, result = (np.zeros(tile * size, np.uint8) for size in (source_size, out_size))
        padded[: rest * source_size] = source[whole * source_size :]
        yield whole, padded, result
        out[whole * out_size :] = result[: rest * out_size]


class Cast(GgmlCodec):
    version = 1

    def __init__(self, type_name: str) -> None:
        super().__init__(type_name)
        self.description = f"The source's values as {type_name}, rounded to nearest, ties to even."

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        return (Part("", self.type_name, shape),)

    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats:
        return widen(parts[0], self.type_name)

    def _run_encoder(
        self, data: Bytes, dtype: str, out: Bytes, importance: Floats | None
    ) -> list[tuple[float, float]]:
        kernel = catalog.caster(KINDS[dtype], KINDS[self.type_name])
        runs = whole_tiles(data, out, out.size // self.block_bytes, LANES)
        return [kernel(source, target) for _, source, target in runs]
