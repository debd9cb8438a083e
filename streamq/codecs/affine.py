"""MLX's affine codec: unsigned codes, with a scale and a bias for each group."""

from collections.abc import Sequence

from streamq.codecs.codec import Codec, ErrorSums, Part
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import BIASED, KINDS
from streamq.codecs.packed import Packed
from streamq.codecs.search import search_integers
from streamq.containers.dtypes import Bytes, Floats, Shape

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)


class Affine(Packed):
    version = 1
    takes_importance = True
    search_version = 2
    search_is_default = True

    def __init__(self, bits: int, group_size: int) -> None:
        self.bits = bits
        self.block = group_size
        self.name = f"affine-{bits}-g{group_size}"
        self.description = (
            f"Parts: codes, scales, biases. Each row of codes is one little-endian bit stream of "
            f"unsigned {bits}-bit codes. value[i] = code[i] * scales[i // {group_size}] + "
            f"biases[i // {group_size}], along the last axis."
        )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        groups = (*rows, columns // self.block)
        return (
            Part("", "U32", (*rows, columns * self.bits // 32)),
            Part("scales", dtype, groups),
            Part("biases", dtype, groups),
        )

    def smaller_blocks(self) -> tuple[Codec, ...]:
        return tuple(Affine(self.bits, size) for size in GROUP_SIZES[::-1] if size < self.block)

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        kernel = catalog.affine_encoder(KINDS[dtype], self.bits, self.block)
        return ErrorSums(*kernel(data, *parts))

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        arrays, version = (data, *parts), self.search_version
        return search_integers(arrays, dtype, importance, self.bits, self.block, BIASED, version)

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        kernel = catalog.affine_decoder(KINDS[dtype], self.bits, self.block, KINDS[target])
        kernel(*parts, out)


class Centered(Affine):
    """A source's symmetric integers: each bias is its scale times minus half the codes.

    They are affine under the same name, and codecs that have no bias can hold them too.
    """
