"""`pack-quantized`: integer codes, with a scale and perhaps a zero point for each group."""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.affine import GROUP_SIZES, Centered
from streamq.codecs.codec import Codec, ErrorSums, Part
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS, SYMMETRIC, ZERO_POINT
from streamq.codecs.search import search_integers
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, Shape


class Integers(CompressedCodec):
    kind = "int"
    takes_importance = True
    search_version = 2
    search_is_default = True

    def __init__(self, bits: int, group_size: int, symmetric: bool) -> None:
        self.bits, self.block, self.symmetric = bits, group_size, symmetric
        self.row_block = 0 if symmetric else 32 // bits
        self.name = self._name(f"int{bits}-g{group_size}{'' if symmetric else '-asym'}")
        zero = 2 ** (bits - 1) if symmetric else f"zero_point[i // {group_size}]"
        self.description = (
            f"Parts: packed, scale{'' if symmetric else ', zero_point'}. Each row of packed is one "
            f"little-endian bit stream of unsigned {bits}-bit codes. value[i] = (code[i] - {zero}) "
            f"* scale[i // {group_size}], along the last axis."
        )
        if not symmetric:
            self.description += " Zero points are packed likewise, but down each column of words."

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        groups = columns // self.block
        parts = (
            Part("packed", "I32", (*rows, columns * self.bits // 32)),
            Part("scale", dtype, (*rows, groups)),
        )
        if self.symmetric:
            return parts
        words = -(-rows[-1] // self.row_block)
        return (*parts, Part("zero_point", "I32", (*rows[:-1], words, groups)))

    def smaller_blocks(self) -> tuple[Codec, ...]:
        sizes = (size for size in GROUP_SIZES[::-1] if size < self.block)
        return tuple(Integers(self.bits, size, self.symmetric) for size in sizes)

    def keeps_codes_of(self, source: Codec) -> bool:
        if self.symmetric and isinstance(source, Centered):
            return (source.bits, source.block) == (self.bits, self.block)
        return source == self

    def _room_for_zero_points(self, parts: Sequence[Bytes]) -> Bytes:
        return np.zeros(0 if self.symmetric else parts[2].size * 8 // self.bits, np.uint8)

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        grid = SYMMETRIC if self.symmetric else ZERO_POINT
        kernel = catalog.affine_encoder(KINDS[dtype], self.bits, self.block, grid)
        zeros = self._room_for_zero_points(parts)
        sums = ErrorSums(*kernel(data, parts[0], parts[1], zeros))
        if not self.symmetric:
            self.pack_zero_points(zeros, parts[2])
        return sums

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        """Scales stay positive: vLLM's kernel for int8 activations misreads a negative one."""
        grid = SYMMETRIC if self.symmetric else ZERO_POINT
        version = self.search_version
        if version == 1 and not self.symmetric:
            zeros = self.unpack_zero_points(parts[2])
        else:
            zeros = self._room_for_zero_points(parts)
        groups = parts[1].size // ITEM_SIZES[dtype]  # The last words may have room for more.
        arrays = data, parts[0], parts[1], zeros[:groups]
        sums = search_integers(arrays, dtype, importance, self.bits, self.block, grid, version)
        if not self.symmetric:
            self.pack_zero_points(zeros, parts[2])
        return sums

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        if self.symmetric:
            zeros = np.full(parts[1].size // ITEM_SIZES[dtype], 2 ** (self.bits - 1), np.uint8)
        else:
            zeros = self.unpack_zero_points(parts[2])
        kinds = KINDS[dtype], KINDS[target]
        catalog.affine_decoder(kinds[0], self.bits, self.block, kinds[1], True)(
            *parts[:2], zeros, out
        )

    def pack_zero_points(self, zeros: Bytes, packed: Bytes) -> None:
        groups = self._columns // self.block
        rows, words = zeros.reshape(-1, self.row_block, groups), packed.view("<u4")
        words[:] = 0
        for row in range(self.row_block):
            words |= np.left_shift(rows[:, row], row * self.bits, dtype=np.uint32).ravel()

    def unpack_zero_points(self, packed: Bytes) -> Bytes:
        words = packed.view("<u4").reshape(-1, 1, self._columns // self.block)
        shifts = np.arange(0, 32, self.bits, dtype=np.uint32)[:, None]
        zeros: Bytes = ((words >> shifts) & (2**self.bits - 1)).astype(np.uint8).ravel()
        return zeros
