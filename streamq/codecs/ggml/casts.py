"""The types that are plain floats."""

from collections.abc import Sequence

from streamq.codecs.codec import Part
from streamq.codecs.ggml.codec import GgmlCodec
from streamq.codecs.ggml.tiling import whole_tiles
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.containers.dtypes import Bytes, Floats, Shape, widen

CASTS = ("F32", "F16", "BF16")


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
