"""compressed-tensors' schemes: their names, and how a config spells each codec."""

import re
from typing import Any

from streamq.codecs.compressed import COMPRESSED_CODECS, CompressedCodec

SCHEMES = {
    "W4A16": "ct-int4-g128",
    "W4A16_ASYM": "ct-int4-g128-asym",
    "W8A16": "ct-int8-g128",
    "W8A8": "ct-int8-channel-a8",
    "FP8": "ct-fp8-tensor-a8",
    "FP8_DYNAMIC": "ct-fp8-channel-a8",
    "FP8_BLOCK": "ct-fp8-block-a8",
    "MXFP4": "ct-mxfp4-a4",
    "MXFP4A16": "ct-mxfp4",
    "MXFP8": "ct-mxfp8-a8",
    "MXFP8A16": "ct-mxfp8",
    "NVFP4": "ct-nvfp4-a4",
    "NVFP4A16": "ct-nvfp4",
}
_FP8_BLOCK = 128


def regrouped(name: str, group_size: int) -> str | None:
    """The codec in groups of that size, if it has such a form."""
    if (codec := COMPRESSED_CODECS.get(name)) is None:
        return None
    if codec.kind == "int":
        name = re.sub(r"-g\d+", f"-g{group_size}", name)
        return name if name in COMPRESSED_CODECS else None
    return name if codec.block == group_size else None


def format_of(codec: CompressedCodec) -> str:
    if codec.kind == "mx":
        return "mxfp4-pack-quantized" if codec.bits == 4 else "mxfp8-quantized"
    formats = {
        "int": "pack-quantized",
        "int8-channel": "int-quantized",
        "nvfp4": "nvfp4-pack-quantized",
    }
    return formats.get(codec.kind, "float-quantized")


def _type_of(codec: CompressedCodec) -> str:
    return "int" if codec.kind in ("int", "int8-channel") else "float"


def weight_arguments(codec: CompressedCodec) -> dict[str, Any]:
    grouped = {"strategy": "group", "group_size": codec.block}
    layouts: dict[str, dict[str, Any]] = {
        "int": grouped if codec.symmetric else grouped | {"zp_dtype": "torch.int8"},
        "int8-channel": {"strategy": "channel"},
        "fp8-tensor": {"strategy": "tensor"},
        "fp8-channel": {"strategy": "channel"},
        "fp8-block": {"strategy": "block", "block_structure": [_FP8_BLOCK, _FP8_BLOCK]},
        "mx": grouped | {"scale_dtype": "torch.uint8"},
        "nvfp4": grouped | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    }
    return {
        "num_bits": codec.bits,
        "type": _type_of(codec),
        "symmetric": codec.symmetric,
        "dynamic": False,
        **layouts[codec.kind],
    }


def input_arguments(codec: CompressedCodec) -> dict[str, Any] | None:
    if not codec.activation_bits:
        return None
    layouts: dict[str, dict[str, Any]] = {
        "int8-channel": {"strategy": "token"},
        "fp8-tensor": {"strategy": "tensor", "dynamic": False},
        "fp8-channel": {"strategy": "token"},
        "fp8-block": {"strategy": "group", "group_size": _FP8_BLOCK},
        "mx": {"strategy": "group", "group_size": codec.block, "scale_dtype": "torch.uint8"},
        "nvfp4": weight_arguments(codec) | {"dynamic": "local"},  # All but the global scale.
    }
    return {
        "num_bits": codec.activation_bits,
        "type": _type_of(codec),
        "symmetric": True,
        "dynamic": True,
        **layouts[codec.kind],
    }
