"""Finds codes that no config explains, which would be taken for weights and give noise."""

import re
from collections.abc import Collection

from streamq.checkpoints.packings.pairing import Tensors
from streamq.codecs.ggml import GGML_CODECS
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError

_CODE_NAME = re.compile(r".*\.(q?weight|weight[._]packed)|.*_blocks")
_CODE_DTYPES = ("U8", "I8", "U32", "I32")


def refuse_own_codes(tensors: Tensors, bare_files: Collection[str], place: str) -> None:
    """`bare_files` are those that --to safetensors wrote, which only a manifest describes."""
    for tensor in tensors.values() if bare_files else ():
        if tensor.file in bare_files and _holds_own_codes(tensor, tensors):
            raise InputError(
                f"{place} was quantized by `--to safetensors`, and {tensor.name} holds codes, not "
                "weights. Start from the model that it was made from, or read the folder with "
                "streamq.open(), which decodes it."
            )


def _holds_own_codes(tensor: StoredTensor, tensors: Tensors) -> bool:
    if tensor.dtype in QUANTIZABLE or len(tensor.shape) < 2 or not tensor.size:
        return False
    stem = tensor.name.removesuffix(".packed")
    if f"{stem}.scales" in tensors or f"{stem}.scale" in tensors:
        return True
    # ggml's blocks hold their scales, so only the length of a row tells them from a mask.
    blocks = (c.parts("F32", (1, c.block))[0] for c in GGML_CODECS.values() if c.block > 1)
    return any(tensor.dtype == b.dtype and not tensor.shape[-1] % b.shape[-1] for b in blocks)


def refuse_integer_weights(tensors: Tensors, place: str) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype in _CODE_DTYPES and len(tensor.shape) > 1 and _CODE_NAME.fullmatch(name):
            raise InputError(
                f"{place}: {name} is {tensor.dtype}, so it holds codes that no quantization block "
                "in the config explains. Restore the model's own config.json, or start from its "
                "BF16 weights."
            )
