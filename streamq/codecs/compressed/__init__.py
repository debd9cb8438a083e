"""The codecs of compressed-tensors checkpoints, which AutoRound writes too."""

from streamq.codecs.affine import GROUP_SIZES
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.compressed.floats import Fp8, Mx, Nvfp4Codec
from streamq.codecs.compressed.int8_rows import Int8Rows
from streamq.codecs.compressed.integers import Integers
from streamq.codecs.compressed.static_fp8 import StaticFp8

__all__ = ["COMPRESSED_CODECS", "CompressedCodec"]

COMPRESSED_CODECS: dict[str, CompressedCodec] = {
    codec.name: codec
    for codec in (
        *(
            Integers(bits, size, symmetric)
            for symmetric in (True, False)
            for bits in (4, 8)
            for size in GROUP_SIZES
        ),
        *(Fp8(kind, inputs) for kind in ("fp8-channel", "fp8-block") for inputs in (None, 8)),
        *(Mx("ct", bits, inputs) for bits in (4, 8) for inputs in (None, bits)),
        *(Nvfp4Codec(inputs) for inputs in (None, 4)),
        StaticFp8(),
        Int8Rows(),
        *(Mx("ar", bits, inputs) for bits in (4, 8) for inputs in (None, 4, 8)),
    )
}
