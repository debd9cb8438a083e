"""Pairs a quantized checkpoint's codes with their scales, by what its config declares."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from streamq.checkpoints.packings import scaled_floats
from streamq.checkpoints.packings.auto_round import AUTO_ROUND, auto_round_tensors
from streamq.checkpoints.packings.compressed import compressed_tensors
from streamq.checkpoints.packings.grouped import Grouped
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.packings.pairing import (
    Tensors,
    UnreadableError,
    grouped_tensor,
    with_columns,
)
from streamq.codecs import CODECS
from streamq.codecs.ggml import GGML_CODECS
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError

_BLOCKS = ("quantization", "quantization_config", "compression_config")
_SCALE_ENDINGS = (".weight_scale", "_weight_scale", ".scale", ".scales", "_scales", "_scale_inv")
_CODE_ENDINGS = ("", ".weight", ".weight_packed", ".packed", "_blocks")
# They serve activations or restate a shape, so the weights decode without them.
_UNNEEDED = (".weight_shape", ".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
_CODE_NAME = re.compile(r".*\.(q?weight|weight[._]packed)|.*_blocks")
_CODE_DTYPES = ("U8", "I8", "U32", "I32")
# Masks, positions and tables are integers in models that are not quantized.
_NO_CODES = ("bias", "mask", "_ids", "tid2eid", "_extra_state", "num_batches_tracked", "_shape")
_ONLY_WITH_CODES = re.compile(r"\.(absmax|quant_state|SCB|qzeros|scales|codebooks)(\.|$)")
# These blocks change what a runtime computes from weights that are plain floats.
_ACT_ON_FLOATS = ("bitnet", "fp_quant", "quark")
_ROTATIONS = ("transform_config", "rotation_config")


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and type(value) is dict else value
        for key, value in config.items()
        if key not in (*_BLOCKS, "expert_dtype")
    }


def quantization_block(config: dict[str, Any]) -> dict[str, Any]:
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    blocks = (level.get(key) for key in _BLOCKS for level in levels)
    block: dict[str, Any] = next((each for each in blocks if each and isinstance(each, dict)), {})
    stated = {
        key: value for level in levels for key, value in level.items() if key == "expert_dtype"
    }
    return stated | block if block else {}


def is_mlx_block(block: dict[str, Any]) -> bool:
    return "bits" in block and "quant_method" not in block


def method_of(block: dict[str, Any]) -> str:
    if is_mlx_block(block):
        return "MLX"
    if "quant_method" not in block and "quant_algo" in block:
        return scaled_floats.MODELOPT
    return "bitsandbytes" if "load_in_4bit" in block else str(block.get("quant_method")).lower()


def is_stale(block: dict[str, Any], tensors: Tensors) -> bool:
    """Whether the weights were decoded or merged, and then saved under their old config."""
    if not block or method_of(block) in _ACT_ON_FLOATS or any(map(block.get, _ROTATIONS)):
        return False
    return not any(
        (tensor.dtype not in (*QUANTIZABLE, "F64", "I64", "BOOL") and not name.endswith(_NO_CODES))
        or _ONLY_WITH_CODES.search(name)
        or name.endswith(".pre_quant_scale")
        for name, tensor in tensors.items()
    )


def unpack_tensors(
    tensors: Tensors, block: dict[str, Any], place: str, as_source: bool = True
) -> tuple[Tensors, list[StoredTensor]]:
    """The logical tensors, and the stored ones that no decoder needs."""
    try:
        found = list(_finder(block, as_source)(tensors, block))
        used = {part.name for tensor in found for part in tensor.parts}
        rest = {name: tensor for name, tensor in tensors.items() if name not in used}
        unneeded = [rest.pop(name) for name in list(rest) if found and name.endswith(_UNNEEDED)]
        _refuse_leftovers(rest, bool(block))
        if twice := [tensor.name for tensor in found if tensor.name in rest]:
            raise UnreadableError(f"{twice[0]} is there both quantized and plain")
    except UnreadableError as error:
        raise InputError(
            f"{place} is quantized in a way that streamq cannot read: {error}. Check that "
            "config.json is the model's own, or start from its BF16 weights."
        ) from None
    return rest | {tensor.name: tensor for tensor in found}, unneeded


def _finder(
    block: dict[str, Any], as_source: bool
) -> Callable[[Tensors, dict[str, Any]], Iterator[PackedTensor]]:
    if not block:
        return lambda *_: iter(())
    if is_mlx_block(block):
        return _mlx
    finders = {"mxfp4": _mxfp4_blocks, "compressed-tensors": compressed_tensors}
    # It renames and cuts experts in a way that only its own loader undoes, and packs integers
    # down the columns, where no piece of rows can be read alone.
    if not as_source:
        finders[AUTO_ROUND] = auto_round_tensors
    method = method_of(block)
    if method in scaled_floats.METHODS:
        return functools.partial(scaled_floats.find, method)
    if method not in finders:
        known = ", ".join(["fp8", scaled_floats.FBGEMM, scaled_floats.MODELOPT, *finders])
        raise UnreadableError(f"its quant_method is {method:.60}, not one of {known}")
    return finders[method]


def _refuse_leftovers(rest: Tensors, declared: bool) -> None:
    """Codes or scales that were taken for weights would give a model of noise."""
    for name, tensor in rest.items():
        is_packed = tensor.dtype in ("U8", "U32") and name.endswith(".weight")
        is_fp8 = tensor.dtype in ("F8_E4M3", "F8_E5M2")
        if declared and (is_packed or is_fp8 or name.endswith(("_packed", ".qweight"))):
            raise UnreadableError(f"{name} has no scales that the config explains")
        if ".quant_state." in name:  # bitsandbytes can keep its codes in a tensor of floats.
            raise UnreadableError(f"{name} shows that it holds the codes of bitsandbytes")
        for ending in filter(name.endswith, _SCALE_ENDINGS):
            stem = name.removesuffix(ending)
            codes = [rest.get(stem + e) for e in _CODE_ENDINGS]
            if any(each and each.dtype not in QUANTIZABLE for each in codes):
                raise UnreadableError(f"no quantization block in its config explains {name}")


def _mxfp4_blocks(tensors: Tensors, _block: dict[str, Any]) -> Iterator[PackedTensor]:
    for name, codes in tensors.items():
        if name.endswith("_blocks") and codes.dtype == "U8":
            scales = tensors.get(name.removesuffix("_blocks") + "_scales")
            if scales is None or len(codes.shape) < 3:
                raise UnreadableError(f"{name} has no scales, or no blocks")
            shape = (*codes.shape[:-2], 2 * codes.shape[-2] * codes.shape[-1])
            yield grouped_tensor(name, shape, Grouped("mxfp4"), codes, scales)


def _mlx(tensors: Tensors, block: dict[str, Any]) -> Iterator[PackedTensor]:
    for name, codes in tensors.items():
        module = name.removesuffix(".weight")
        if codes.dtype != "U32" or f"{module}.scales" not in tensors:
            continue
        own = block[module] if isinstance(block.get(module), dict) else block
        # What is left out, or null as in mlx-lm's mixed presets, is MLX's default for the mode.
        own = {key: own[key] for key in ("mode", "bits", "group_size") if own.get(key) is not None}
        mode = own.get("mode", "affine")
        bits, group = own.get("bits", 8 if mode == "mxfp8" else 4), own.get("group_size", 64)
        codec = f"affine-{bits}-g{group}" if mode == "affine" else str(mode)
        if codec not in CODECS or type(bits) is not int or bits < 1:
            raise UnreadableError(f"{module} is stored as {codec}")
        if f"{module}.global_scale" in tensors:
            raise UnreadableError(f"{module} has a global scale")
        grid = [tensors[n] for n in (f"{module}.scales", f"{module}.biases") if n in tensors]
        yield grouped_tensor(name, with_columns(codes, bits), Grouped(codec), codes, *grid)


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
