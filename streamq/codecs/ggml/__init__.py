"""The tensor types of GGUF, by ggml's names for them."""

from streamq.codecs.ggml.blocks import BlockCodec, repack_mxfp4
from streamq.codecs.ggml.codebook_codec import CodebookCodec
from streamq.codecs.ggml.codebooks import CODEBOOKS
from streamq.codecs.ggml.codec import CASTS, Cast, GgmlCodec
from streamq.codecs.ggml.layouts import LAYOUTS

__all__ = ["GGML_CODECS", "GgmlCodec", "repack_mxfp4"]

GGML_CODECS: dict[str, GgmlCodec] = {
    codec.type_name: codec
    for codec in (*map(BlockCodec, LAYOUTS), *map(CodebookCodec, CODEBOOKS), *map(Cast, CASTS))
}
