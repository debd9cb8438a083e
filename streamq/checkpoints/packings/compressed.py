"""Finds the tensors of a compressed-tensors checkpoint: by shape, and by config where need be."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamq.checkpoints.name_search import BadRegexError, NameSearch
from streamq.checkpoints.packings.fp8_blocks import EXPONENT_DTYPES
from streamq.checkpoints.packings.grouped import Grouped, Nvfp4, SymmetricIntegers
from streamq.checkpoints.packings.integers import RowIntegers, SignedBytes
from streamq.checkpoints.packings.packing import PackedTensor, packed
from streamq.checkpoints.packings.pairing import (
    Tensors,
    UnreadableError,
    fp4_tensor,
    fp8_tensor,
    grouped_tensor,
    mismatched,
    nvfp4_tensor,
    with_columns,
)
from streamq.codecs import CODECS
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import StoredTensor

REGEX = "re:"
EVERY_LINEAR = "Linear"


class _Group(NamedTuple):
    weights: dict[str, Any]
    targets: list[str]


def compressed_tensors(tensors: Tensors, block: dict[str, Any]) -> Iterator[PackedTensor]:
    for key in ("transform_config", "sparsity_config"):
        if block.get(key):
            raise UnreadableError(f"it has a {key}")
    groups, search = _groups(block), NameSearch()
    for name, codes in tensors.items():
        if name.endswith(".weight_g_idx"):
            raise UnreadableError(f"{name} is a reordering")
        weight = name.removesuffix("_packed")
        if not (scales := tensors.get(f"{weight}_scale")) or codes.dtype in QUANTIZABLE:
            continue
        zeros, divisor = (tensors.get(f"{weight}_{x}") for x in ("zero_point", "global_scale"))
        if codes.dtype == "I32" and weight != name and not divisor:
            yield _integers(weight, codes, scales, zeros, groups, search)
        elif codes.dtype == "U8" and weight != name and divisor and not zeros:
            yield nvfp4_tensor(weight, Nvfp4(), codes, scales, divisor)
        elif extra := zeros or divisor:
            raise mismatched("a tensor of any known format", codes, scales, extra)
        elif codes.dtype == "U8" and weight != name:
            yield fp4_tensor(weight, codes, scales)
        elif codes.dtype == "F8_E4M3" and scales.dtype in EXPONENT_DTYPES:
            yield grouped_tensor(weight, codes.shape, Grouped("mxfp8"), codes, scales)
        elif codes.dtype == "F8_E4M3":
            yield fp8_tensor(codes, scales, _fp8_block(codes, scales, groups), powers_of_two=False)
        elif codes.dtype == "I8" and weight == name:
            yield _signed_bytes(codes, scales, groups)


def _groups(block: dict[str, Any]) -> list[_Group]:
    listed = block.get("config_groups")
    return [
        _Group(group["weights"], [*map(str, targets)] if type(targets) is list else [])
        for group in (listed.values() if isinstance(listed, dict) else ())
        if type(group) is dict and type(group.get("weights")) is dict
        for targets in [group.get("targets")]
    ]


def _fp8_block(codes: StoredTensor, scales: StoredTensor, groups: list[_Group]) -> object:
    """None for a scale to each row, or to each matrix."""
    sizes = [g.weights.get("block_structure") for g in groups if g.weights.get("type") == "float"]
    blocks = [size for size in sizes if size is not None]
    by_row = scales.shape in (codes.shape[:-1], (*codes.shape[:-1], 1))
    plain = by_row or math.prod(scales.shape) == math.prod(codes.shape[:-2])
    if not blocks or (plain and None in sizes):
        return None
    if blocks.count(blocks[0]) != len(blocks):
        raise UnreadableError("its config_groups do not give one block_structure")
    return blocks[0]


def _signed_bytes(codes: StoredTensor, scales: StoredTensor, groups: list[_Group]) -> PackedTensor:
    schemes = [group.weights for group in groups if group.weights.get("type") == "int"]
    if len(codes.shape) == 2 and codes.size and scales.dtype in QUANTIZABLE:
        rows, columns = codes.shape
        for scheme in filter(lambda scheme: scheme.get("symmetric", True), schemes):
            size = columns if scheme.get("strategy") == "channel" else scheme.get("group_size")
            if type(size) is int and size > 0 and scales.shape == (rows, columns / size):
                return packed(codes.name, codes.shape, SignedBytes(), codes, scales)
    raise mismatched("symmetric integers by row or group, as in its config_groups", codes, scales)


def _integers(
    name: str,
    codes: StoredTensor,
    scales: StoredTensor,
    zeros: StoredTensor | None,
    groups: list[_Group],
    search: NameSearch,
) -> PackedTensor:
    own = [group for group in groups if group.weights.get("type") == "int"]
    alike = [group for group in own if bool(group.weights.get("symmetric", True)) != bool(zeros)]
    if own and not alike:
        lack = "symmetric, but has" if zeros else "not symmetric, but has no"
        raise UnreadableError(f"{codes.name} is {lack} zero points")
    parts = (codes, scales, zeros) if zeros else (codes, scales)
    fitting = [group for group in alike if _fits(group.weights, codes, scales, zeros)]
    if not fitting:
        raise mismatched("integers as in any of its config_groups", *parts)
    if len({group.weights["num_bits"] for group in fitting}) > 1:
        fitting = [_targeting(name.removesuffix(".weight"), fitting, search)]
    bits = fitting[0].weights["num_bits"]
    shape = with_columns(codes, bits)
    codec = f"affine-{bits}-g{shape[-1] // scales.shape[-1]}"
    # With F32 scales, code * scale + bias would round differently from (code - zero) * scale.
    if not zeros and bits in (4, 8) and codec in CODECS and scales.dtype != "F32":
        return grouped_tensor(name, shape, SymmetricIntegers(codec, zero=2 ** (bits - 1)), *parts)
    return packed(name, shape, RowIntegers(bits), *parts)


def _fits(
    scheme: dict[str, Any], codes: StoredTensor, scales: StoredTensor, zeros: StoredTensor | None
) -> bool:
    bits = scheme.get("num_bits")
    if type(bits) is not int or not 1 <= bits <= 8 or len(codes.shape) < 2 or not codes.size:
        return False
    *rows, columns = with_columns(codes, bits)
    size = columns if scheme.get("strategy") == "channel" else scheme.get("group_size")
    if type(size) is not int or size < 1 or columns % size:
        return False
    if scales.dtype not in QUANTIZABLE or scales.shape != (*rows, columns // size):
        return False
    words = -(-rows[0] * bits // 32)
    return not zeros or (
        len(rows) == 1 and (zeros.dtype, zeros.shape) == ("I32", (words, columns // size))
    )


def _targeting(module: str, groups: list[_Group], search: NameSearch) -> _Group:
    """4 bits in groups of 128 have the shapes of 8 in groups of 64, so only a target can tell.

    As in compressed-tensors, a name outranks a pattern, and a pattern the class.
    """
    by_target = {target: group for group in groups for target in group.targets}
    patterns = sorted(each.removeprefix(REGEX) for each in by_target if each.startswith(REGEX))
    try:
        first = search.first(patterns, module, from_start=True)
    except BadRegexError as error:
        raise UnreadableError(f"in its config_groups, the target {error.cause}") from None
    for target in (module, None if first is None else REGEX + first, EVERY_LINEAR):
        if target is not None and target in by_target:
            return by_target[target]
    raise UnreadableError(f"its config_groups do not give one num_bits for {module}")
