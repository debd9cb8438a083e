"""The types that pack blocks of 32 or 256 values."""

import functools
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from streamq.codecs.affine import Centered
from streamq.codecs.codec import Codec, refuse_overflow
from streamq.codecs.ggml.codec import GgmlCodec, whole_tiles
from streamq.codecs.ggml.layouts import LAYOUTS, bit_moves, bundled
from streamq.codecs.ggml.searches import PLAIN, WEIGHTED
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.catalog import Kernel
from streamq.codecs.kernels.constants import KINDS
from streamq.codecs.kernels.ggml.geometry import LANES, SearchPlan
from streamq.containers.dtypes import Bytes, Floats, widen

# Beside the most important column near it, none counts for less than this. Fits stay well
# conditioned, and a column that calibration never saw active is not thrown away.
_LEAST_IN_GROUP, _LEAST_IN_BLOCK = 2.0**-13, 2.0**-20
# F16 holds a BF16 scale exactly down to 2^-17. Below, it is off by 2^-25 at most, times a code.
INT4_TOLERANCE = 2.0**-22


@functools.cache
def _settings(type_name: str, weighted: bool) -> tuple[object, ...]:
    """The arguments of the encoder that are the same for every tensor."""
    layout, search = bundled(LAYOUTS[type_name]), (WEIGHTED if weighted else PLAIN)[type_name]
    trials = tuple(
        np.array(table, np.float32).reshape(len(table), -1)
        for table in (search.starts, search.reaches)
    )
    plan = SearchPlan(search.fits, float(search.emphasis), weighted)
    return layout.geometry, bit_moves(layout, packing=True), plan, trials


class TiledCodec(GgmlCodec):
    """Its kernels take `tile` blocks at once. `group` values share a scale."""

    def __init__(self, type_name: str, tile: int, group: int) -> None:
        super().__init__(type_name)
        self._tile, self._group = tile, group

    @abstractmethod
    def _encoder(self, weighted: bool) -> tuple[Kernel, Sequence[object]]:
        """With its last arguments, which are the same for every tensor."""

    @abstractmethod
    def _decoder(self) -> tuple[Kernel, Sequence[object]]: ...

    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats:
        if len(parts) != 1 or parts[0].size % self.block_bytes:
            raise ValueError(f"{self.name} needs one part of whole {self.block_bytes}-byte blocks")
        kernel, settings = self._decoder()
        blocks = parts[0].size // self.block_bytes
        values = np.empty(blocks * self.block, np.float32)
        for _, source, target in whole_tiles(parts[0], values.view(np.uint8), blocks, self._tile):
            kernel(source, target, *settings)
        return values

    def _run_encoder(
        self, data: Bytes, dtype: str, out: Bytes, importance: Floats | None
    ) -> list[tuple[float, float]]:
        weights = np.empty(0, np.uint8) if importance is None else self._weights(importance)
        kernel, settings = self._encoder(weighted=importance is not None)
        return [
            kernel(source, target, KINDS[dtype], weights, first * self.block, *settings)
            for first, source, target in whole_tiles(
                data, out, out.size // self.block_bytes, self._tile
            )
        ]

    def _weights(self, importance: Floats) -> Bytes:
        """Relative to each block's largest, and repeated so that a tile can start anywhere."""
        blocks = importance.astype(np.float32).reshape(-1, self.block)
        most = blocks.max(axis=1, keepdims=True)
        shares = np.divide(blocks, most, out=np.ones_like(blocks), where=most > 0)
        shares = np.maximum(shares, _LEAST_IN_BLOCK).reshape(-1, self._group)
        shares = np.maximum(shares, shares.max(axis=1, keepdims=True) * _LEAST_IN_GROUP)
        return np.resize(shares, importance.size + self._tile * self.block).view(np.uint8)


class BlockCodec(TiledCodec):
    version = 1

    def __init__(self, type_name: str) -> None:
        layout = self._layout = bundled(own := LAYOUTS[type_name])
        tile = LANES * layout.geometry.block // own.geometry.block
        super().__init__(type_name, tile, own.geometry.group)
        self.takes_importance = self.search_is_default = type_name in WEIGHTED
        self.repack_tolerance = INT4_TOLERANCE if type_name == "Q4_0" else 0.0

    def keeps_codes_of(self, source: Codec) -> bool:
        if isinstance(source, Centered):
            return (source.bits, self.type_name) == (4, "Q4_0")
        return source == self or (source.name, self.type_name) == ("mxfp4", "MXFP4")

    def repack(
        self, source: Codec, own: Sequence[Bytes], dtype: str, parts: Sequence[Bytes]
    ) -> None:
        if source == self:
            super().repack(source, own, dtype, parts)
        elif isinstance(source, Centered):
            repack_int4(source, own, dtype, parts[0])
        else:
            repack_mxfp4(own[0], own[1], parts[0])

    def _encoder(self, weighted: bool) -> tuple[Kernel, Sequence[object]]:
        return catalog.ggml_encoder(self._layout.family), _settings(self.type_name, weighted)

    def _decoder(self) -> tuple[Kernel, Sequence[object]]:
        moves = bit_moves(self._layout, packing=False)
        return catalog.ggml_decoder(self._layout.family), (self._layout.geometry, moves)


def repack_mxfp4(codes: Bytes, scales: Bytes, out: Bytes) -> None:
    """Fill `out` with MXFP4 blocks. Scale bytes are copied as they are, even MLX's NaN, 255."""
    if (codes.size, out.size) != (16 * scales.size, 17 * scales.size):
        raise ValueError(
            f"{scales.size} mxfp4 groups need {16 * scales.size} bytes of codes and "
            f"{17 * scales.size} of output, not {codes.size} and {out.size}"
        )
    catalog.mxfp4_repacker()(codes, scales, out)


def repack_int4(source: Centered, own: Sequence[Bytes], dtype: str, out: Bytes) -> None:
    """Fill `out` with Q4_0 blocks, whose nibbles lie as MXFP4's do."""
    with np.errstate(over="ignore"):
        scales = widen(own[1], dtype).astype("<f2").repeat(source.block // 32)
    if not np.isfinite(scales).all():
        refuse_overflow(source.decode(own, dtype).view(np.uint8), "F32", 32, scales.repeat(32))
    nibbles, blocks = np.empty((scales.size, 17), np.uint8), out.reshape(scales.size, 18)
    repack_mxfp4(own[0], np.zeros(scales.size, np.uint8), nibbles.ravel())
    blocks[:, :2], blocks[:, 2:] = scales.view(np.uint8).reshape(-1, 2), nibbles[:, 1:]
