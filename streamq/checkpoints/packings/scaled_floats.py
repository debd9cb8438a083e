"""Finds FP8 and FP4 codes with their scales, as transformers, ModelOpt and FBGEMM name them."""

from collections.abc import Iterator
from typing import Any

from streamq.checkpoints.packings.fp8_blocks import EXPONENT_DTYPES
from streamq.checkpoints.packings.grouped import ModelOptNvfp4
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.packings.pairing import (
    Tensors,
    UnreadableError,
    fp4_tensor,
    fp8_tensor,
    nvfp4_tensor,
)
from streamq.containers.safetensors_file import StoredTensor

MODELOPT, FBGEMM = "modelopt", "fbgemm_fp8"
METHODS = ("fp8", "mxfp8", FBGEMM, MODELOPT, "modelopt_mixed", "modelopt_fp4")
_MODELOPT_BLOCK = [128, 128]
_MX_GROUP = 32


def find(method: str, tensors: Tensors, block: dict[str, Any]) -> Iterator[PackedTensor]:
    """Whatever its name, a scale multiplies its codes."""
    for name, codes in tensors.items():
        if name.endswith(".pre_quant_scale"):
            raise UnreadableError(f"{name} rescales a layer's inputs, as AWQ and SmoothQuant do")
        if codes.dtype not in ("F8_E4M3", "I8", "U8"):
            continue
        stem = name.removesuffix(".weight")
        names = (f"{name}_scale_inv", f"{stem}.scale", f"{name}_scale", f"{stem}.qscale_weight")
        if not (scales := next((tensors[each] for each in names if each in tensors), None)):
            if codes.dtype == "I8":
                raise UnreadableError(f"{name} has no scales")
        elif whole := tensors.get(f"{name}_scale_2"):
            yield nvfp4_tensor(name, ModelOptNvfp4(), codes, scales, whole)
        elif method == FBGEMM and len(codes.shape) > 2:
            raise UnreadableError(f"{name} holds fused experts, which FBGEMM scales by column")
        elif codes.dtype == "F8_E4M3":
            size = _block_size(codes, scales, block.get("weight_block_size"))
            yield fp8_tensor(codes, scales, size, block.get("scale_fmt") == "ue8m0")
        elif method.startswith(MODELOPT) and scales.dtype not in EXPONENT_DTYPES:
            raise UnreadableError(f"{name} holds integers, and of ModelOpt's only floats are read")
        elif block.get("expert_dtype", "fp4") == "fp4":  # DeepSeek-V4's first config omits it.
            yield fp4_tensor(name, codes, scales)
        else:
            raise UnreadableError(f"{name} is {codes.dtype}, but expert_dtype is not fp4")


def _block_size(codes: StoredTensor, scales: StoredTensor, stated: object) -> object:
    """The config's, unless the scales' shape allows only another. None is for no blocks."""
    if len(codes.shape) == 2 and scales.shape in ((), (1,)) and _exceeds(codes, stated):
        return None
    if stated is not None or len(codes.shape) != 2:
        return stated
    if scales.shape[1::2] == (1, 1):  # Shaped for broadcasting: [down, 1, across, 1].
        return _MODELOPT_BLOCK
    rows, columns = codes.shape
    is_mx = scales.dtype in EXPONENT_DTYPES and scales.shape == (rows, columns / _MX_GROUP)
    return [1, _MX_GROUP] if is_mx else None


def _exceeds(codes: StoredTensor, size: object) -> bool:
    sides = zip(codes.shape, size if type(size) is list else (), strict=False)
    return any(type(side) is int and length > side for length, side in sides)
