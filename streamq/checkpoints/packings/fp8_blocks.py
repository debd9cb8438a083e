"""FP8 codes with a scale for each block of rows and columns. The last blocks may be ragged."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamq.checkpoints.packings.packing import PackedTensor, Packing, row_span
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.microscaled import E8M0
from streamq.codecs.unpacking import unpack_fp8
from streamq.containers.dtypes import Bytes, Floats, widen
from streamq.containers.folder import Span
from streamq.errors import InputError

EXPONENT_DTYPES = ("F8_E8M0", "U8")
_MXFP8 = "mxfp8"


def exponents_of(scales: Floats) -> Bytes | None:
    """As E8M0, or None if a finite scale is not a power of two."""
    exponents = (scales.view(np.uint32) >> 23).astype(np.uint8)
    return None if (E8M0[exponents] != scales)[np.isfinite(scales)].any() else exponents


class Fp8Blocks(Packing, frozen=True):
    rows: int
    columns: int
    powers_of_two: bool

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], -(-shape[-2] // self.rows), -(-shape[-1] // self.columns))

    def _scale_row(self, tensor: PackedTensor, row: int) -> int:
        matrix, within = divmod(row, tensor.shape[-2])
        return matrix * self.scale_shape(tensor.shape)[-2] + within // self.rows

    def spans(self, tensor: PackedTensor, rows: range) -> tuple[Span, ...]:
        codes, scales = tensor.parts
        all_rows = codes.size // tensor.shape[-1]
        blocks = range(self._scale_row(tensor, rows[0]), self._scale_row(tensor, rows[-1]) + 1)
        all_blocks = self._scale_row(tensor, all_rows)
        return row_span(codes, all_rows, rows), row_span(scales, all_blocks, blocks)

    def _by_matrix(self, tensor: PackedTensor, rows: range) -> Iterator[tuple[range, slice]]:
        """Blocks start afresh in each matrix of a fused tensor. Gives its rows and scale rows."""
        height, first = tensor.shape[-2], self._scale_row(tensor, rows[0])
        for top in range(rows.start - rows.start % height, rows.stop, height):
            own = range(max(top, rows.start), min(top + height, rows.stop))
            ends = [self._scale_row(tensor, row) - first for row in (own[0], own[-1])]
            yield own, slice(ends[0], ends[1] + 1)

    def _scales(self, tensor: PackedTensor, data: Bytes) -> Floats:
        dtype = tensor.parts[1].dtype
        values = E8M0[data] if dtype in EXPONENT_DTYPES else widen(data, dtype).copy()
        return values.reshape(-1, self.scale_shape(tensor.shape)[-1])

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        height, width = tensor.shape[-2:]
        codes, scales = data[0].reshape(len(rows), width), self._scales(tensor, data[1])
        matrices = [
            unpack_fp8(
                codes[own.start - rows.start : own.stop - rows.start].ravel(),
                scales[blocks],
                len(own),
                width,
                self.rows,
                self.columns,
                own.start % height % self.rows,
                tensor.dtype,
            )
            for own, blocks in self._by_matrix(tensor, rows)
        ]
        return matrices[0] if len(matrices) == 1 else np.concatenate(matrices)

    def lossless_codec(self, tensor: PackedTensor) -> Codec | None:
        codec = CODECS[_MXFP8]
        fits = self.columns % codec.block == 0 and tensor.shape[-1] % codec.block == 0
        return codec if self.powers_of_two and fits else None

    def repack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Sequence[Bytes]:
        if (exponents := exponents_of(self._scales(tensor, data[1]))) is None:
            raise InputError(
                f"{tensor.parts[1].file}: {tensor.parts[1].name} has changed since the job was "
                "planned, and no longer holds powers of two. Run the same command again."
            )
        group = CODECS[_MXFP8].block
        height, per_matrix = tensor.shape[-2], self.scale_shape(tensor.shape)[-2]
        matrix, within = np.divmod(np.arange(rows.start, rows.stop), height)
        block_rows = matrix * per_matrix + within // self.rows
        block_columns = np.arange(0, tensor.shape[-1], group) // self.columns
        return data[0], exponents[:, block_columns][block_rows - block_rows[0]].ravel()
