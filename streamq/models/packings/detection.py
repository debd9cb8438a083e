"""Pairs a quantized checkpoint's codes with their scales, by what its config declares."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from streamq.codecs import CODECS
from streamq.containers.dtypes import QUANTIZABLE, Shape, byte_size
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.models.packings.fp8_blocks import EXPONENT_DTYPES, Fp8Blocks
from streamq.models.packings.grouped import Grouped, SymmetricIntegers
from streamq.models.packings.packing import PackedTensor, packed

Tensors = dict[str, StoredTensor]

_BLOCKS = ("quantization", "quantization_config")
_SCALE_ENDINGS = (".weight_scale_inv", ".weight_scale", ".scales", "_scales", "_scale_inv")
# They serve activations or restate a shape, so the weights decode without them.
_UNNEEDED = (".weight_shape", ".input_scale", ".input_global_scale", ".k_scale", ".v_scale")

_SCALE_DTYPES = {"mxfp4": EXPONENT_DTYPES, "mxfp8": EXPONENT_DTYPES, "nvfp4": ("F8_E4M3", "U8")}


class _UnreadableError(Exception):
    pass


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


def unpack_tensors(
    tensors: Tensors, block: dict[str, Any], place: str
) -> tuple[Tensors, list[StoredTensor]]:
    """The logical tensors, and the stored ones that no decoder needs."""
    try:
        found = list(_finder(block)(tensors, block))
        used = {part.name for tensor in found for part in tensor.parts}
        rest = {name: tensor for name, tensor in tensors.items() if name not in used}
        unneeded = [rest.pop(name) for name in list(rest) if found and name.endswith(_UNNEEDED)]
        _refuse_leftovers(rest, bool(block))
        if twice := [tensor.name for tensor in found if tensor.name in rest]:
            raise _UnreadableError(f"{twice[0]} is there both quantized and plain")
    except _UnreadableError as error:
        raise InputError(
            f"{place} is quantized in a way that streamq cannot read: {error}. Check that "
            "config.json is the model's own, or start from its BF16 weights."
        ) from None
    return rest | {tensor.name: tensor for tensor in found}, unneeded


def _finder(block: dict[str, Any]) -> Callable[[Tensors, dict[str, Any]], Iterator[PackedTensor]]:
    if not block:
        return lambda *_: iter(())
    if is_mlx_block(block):
        return _mlx
    finders = {"fp8": _fp8, "mxfp4": _mxfp4_blocks, "compressed-tensors": _compressed_tensors}
    method = str(block.get("quant_method"))
    if method not in finders:
        raise _UnreadableError(f"its quant_method is {method}, not {' or '.join(finders)}")
    return finders[method]


def _refuse_leftovers(rest: Tensors, declared: bool) -> None:
    """Codes or scales that were taken for weights would give a model of noise."""
    for name, tensor in rest.items():
        is_packed = tensor.dtype in ("U8", "U32") and name.endswith(".weight")
        is_fp8 = tensor.dtype in ("F8_E4M3", "F8_E5M2")
        if declared and (is_packed or is_fp8 or name.endswith("_packed")):
            raise _UnreadableError(f"{name} has no scales that the config explains")
        for ending in filter(name.endswith, _SCALE_ENDINGS):
            stem = name.removesuffix(ending)
            codes = [rest.get(stem + e) for e in ("", ".weight", ".weight_packed", "_blocks")]
            if any(each and each.dtype not in QUANTIZABLE for each in codes):
                raise _UnreadableError(f"no quantization block in its config explains {name}")


def _first(tensors: Tensors, *names: str) -> StoredTensor | None:
    return next((tensors[name] for name in names if name in tensors), None)


def _grouped(name: str, shape: Shape, packing: Grouped, *parts: StoredTensor) -> PackedTensor:
    if len(shape) < 2 or not math.prod(shape):
        raise _UnreadableError(f"{parts[0].name} is not a matrix")
    tensor, codec = packed(name, shape, packing, *parts), CODECS[packing.codec]
    expected = codec.parts(packing.repacked_dtype(tensor), shape)
    wanted = 2 if isinstance(packing, SymmetricIntegers) else len(expected)
    if (
        shape[-1] % codec.block
        or len(parts) != wanted
        or parts[0].size != byte_size(expected[0].dtype, expected[0].shape)
        or any(p.shape != expected[1].shape or p.dtype != parts[1].dtype for p in parts[1:])
        or parts[1].dtype not in _SCALE_DTYPES.get(codec.name, QUANTIZABLE)
    ):
        found = ", ".join(f"{part.name} {part.dtype} {list(part.shape)}" for part in parts)
        raise _UnreadableError(f"these do not make a {codec.name} tensor: {found}")
    return tensor


def _with_columns(codes: StoredTensor, bits: int) -> Shape:
    if not codes.shape:
        return ()
    return (*codes.shape[:-1], byte_size(codes.dtype, codes.shape[-1:]) * 8 // bits)


def _fp4(name: str, codes: StoredTensor, scales: StoredTensor) -> PackedTensor:
    if scales.dtype not in EXPONENT_DTYPES:
        raise _UnreadableError(f"{scales.name} is {scales.dtype}, and only MXFP4's E8M0 is read")
    return _grouped(name, _with_columns(codes, 4), Grouped("mxfp4"), codes, scales)


def _fp8_tensor(
    codes: StoredTensor, scales: StoredTensor, size: object, powers_of_two: bool
) -> PackedTensor:
    if len(codes.shape) < 2 or not codes.size:
        raise _UnreadableError(f"{codes.name} is not a matrix")
    matrices, count = math.prod(codes.shape[:-2]), math.prod(scales.shape)
    if size is None:  # One scale for each matrix, or one for each row.
        size = [codes.shape[-2] if count == matrices else 1, codes.shape[-1]]
    if not (
        isinstance(size, list) and len(size) == 2 and all(type(n) is int and n > 0 for n in size)
    ):
        raise _UnreadableError(f"the block size {size!r:.40} is not two positive numbers")
    rows, columns = map(min, size, codes.shape[-2:])
    packing = Fp8Blocks(rows, columns, powers_of_two or scales.dtype in EXPONENT_DTYPES)
    expected = packing.scale_shape(codes.shape)
    fits = [n for n in scales.shape if n != 1] == [n for n in expected if n != 1]
    if not fits or scales.dtype not in (*QUANTIZABLE, *EXPONENT_DTYPES):
        raise _UnreadableError(
            f"{scales.name} is {scales.dtype} {list(scales.shape)}, but blocks of {size} over "
            f"{list(codes.shape)} need scales of {list(expected)}"
        )
    return packed(codes.name, codes.shape, packing, codes, scales)


def _fp8(tensors: Tensors, block: dict[str, Any]) -> Iterator[PackedTensor]:
    size, powers_of_two = block.get("weight_block_size"), block.get("scale_fmt") == "ue8m0"
    for name, codes in tensors.items():
        if codes.dtype not in ("F8_E4M3", "I8", "U8"):
            continue
        stem = name.removesuffix(".weight")
        if not (scales := _first(tensors, f"{name}_scale_inv", f"{stem}.scale", f"{name}_scale")):
            if codes.dtype == "I8":
                raise _UnreadableError(f"{name} has no scales")
        elif codes.dtype == "F8_E4M3":
            yield _fp8_tensor(codes, scales, size, powers_of_two)
        elif block.get("expert_dtype", "fp4") == "fp4":  # DeepSeek-V4's first config omits it.
            yield _fp4(name, codes, scales)
        else:
            raise _UnreadableError(f"{name} is {codes.dtype}, but expert_dtype is not fp4")


def _mxfp4_blocks(tensors: Tensors, _block: dict[str, Any]) -> Iterator[PackedTensor]:
    for name, codes in tensors.items():
        if name.endswith("_blocks") and codes.dtype == "U8":
            scales = tensors.get(name.removesuffix("_blocks") + "_scales")
            if scales is None or len(codes.shape) < 3:
                raise _UnreadableError(f"{name} has no scales, or no blocks")
            shape = (*codes.shape[:-2], 2 * codes.shape[-2] * codes.shape[-1])
            yield _grouped(name, shape, Grouped("mxfp4"), codes, scales)


def _compressed_tensors(tensors: Tensors, block: dict[str, Any]) -> Iterator[PackedTensor]:
    for key in ("transform_config", "sparsity_config"):
        if block.get(key):
            raise _UnreadableError(f"it has a {key}")
    groups = block.get("config_groups")
    listed = [g for g in (groups.values() if isinstance(groups, dict) else ()) if type(g) is dict]
    schemes = [group["weights"] for group in listed if type(group.get("weights")) is dict]
    for name, codes in tensors.items():
        if name.endswith((".weight_zero_point", ".weight_g_idx", ".weight_global_scale")):
            raise _UnreadableError(f"{name} is a zero point, a reordering or a global scale")
        weight = name.removesuffix("_packed")
        if not (scales := tensors.get(f"{weight}_scale")) or codes.dtype in QUANTIZABLE:
            continue
        if codes.dtype == "I32" and weight != name:
            yield _integers(weight, codes, scales, schemes)
        elif codes.dtype == "U8" and weight != name:
            yield _fp4(weight, codes, scales)
        elif codes.dtype == "F8_E4M3" and scales.dtype in EXPONENT_DTYPES:
            yield _grouped(weight, codes.shape, Grouped("mxfp8"), codes, scales)
        elif codes.dtype == "F8_E4M3":
            size = _agreed([s for s in schemes if s.get("type") == "float"], "block_structure")
            yield _fp8_tensor(codes, scales, size, powers_of_two=False)


def _agreed(schemes: list[dict[str, Any]], key: str) -> Any:
    values = [scheme.get(key) for scheme in schemes]
    if not values or values.count(values[0]) != len(values):
        raise _UnreadableError(f"its config_groups do not give one {key}")
    return values[0]


def _integers(
    name: str, codes: StoredTensor, scales: StoredTensor, schemes: list[dict[str, Any]]
) -> PackedTensor:
    own = [scheme for scheme in schemes if scheme.get("type") == "int"]
    bits, group, symmetric = (_agreed(own, key) for key in ("num_bits", "group_size", "symmetric"))
    codec = f"affine-{bits}-g{group}"
    # With F32 scales, code * scale + bias would round differently from (code - zero) * scale.
    if not symmetric or bits not in (4, 8) or codec not in CODECS or scales.dtype == "F32":
        raise _UnreadableError(
            f"{codes.name} is not symmetric 4 or 8 bits in groups of 32, 64 or 128, "
            "with 16-bit scales"
        )
    packing = SymmetricIntegers(codec, zero=2 ** (bits - 1))
    return _grouped(name, _with_columns(codes, bits), packing, codes, scales)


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
            raise _UnreadableError(f"{module} is stored as {codec}")
        if f"{module}.global_scale" in tensors:
            raise _UnreadableError(f"{module} has a global scale")
        grid = [tensors[n] for n in (f"{module}.scales", f"{module}.biases") if n in tensors]
        yield _grouped(name, _with_columns(codes, bits), Grouped(codec), codes, *grid)
