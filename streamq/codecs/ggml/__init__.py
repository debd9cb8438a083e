"""The tensor types of GGUF, by ggml's names for them."""

from streamq.codecs.ggml.blocks import BlockCodec
from streamq.codecs.ggml.casts import CASTS, Cast
from streamq.codecs.ggml.codec import GgmlCodec
from streamq.codecs.ggml.layouts import LAYOUTS
from streamq.codecs.ggml.repack import repack_mxfp4

__all__ = ["GGML_CODECS", "GgmlCodec", "repack_mxfp4"]

GGML_CODECS: dict[str, GgmlCodec] = {
    codec.type_name: codec for codec in (*map(BlockCodec, LAYOUTS), *map(Cast, CASTS))
}
