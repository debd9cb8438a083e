"""Finds the tensors of an AutoRound checkpoint: integers as GPTQ packs them, and small floats."""

from collections.abc import Iterator
from typing import Any

from streamq.checkpoints.packings.compressed import compressed_tensors
from streamq.checkpoints.packings.integers import ColumnIntegers
from streamq.checkpoints.packings.packing import PackedTensor, packed
from streamq.checkpoints.packings.pairing import Tensors, UnreadableError, mismatched
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import StoredTensor

AUTO_ROUND = "auto-round"
_GPTQ = "auto_round:auto_gptq"  # What its loader assumes where the config names no packing.
_ZERO_OFFSETS = {_GPTQ: 1, "auto_round": 0, "auto_round:gptqmodel": 0}


def auto_round_tensors(tensors: Tensors, block: dict[str, Any]) -> Iterator[PackedTensor]:
    if block.get("rotation_config"):
        raise UnreadableError("it has a rotation_config")
    yield from compressed_tensors(tensors, {})
    extra = block.get("extra_config")
    entries = [block, *(extra.values() if isinstance(extra, dict) else ())]
    stated = [entry.get("group_size") for entry in entries if isinstance(entry, dict)]
    sizes = {size for size in stated if type(size) is int and size}
    form = str(block.get("packing_format", _GPTQ))
    for name in tensors:
        if not name.endswith(".qweight"):
            continue
        if form not in _ZERO_OFFSETS:
            raise UnreadableError(f"its packing_format is {form}, not {' or '.join(_ZERO_OFFSETS)}")
        module = name.removesuffix(".qweight")
        names = (f"{module}.{part}" for part in ("qweight", "scales", "qzeros", "g_idx"))
        parts = [tensors[each] for each in names if each in tensors]
        yield _integers(f"{module}.weight", parts, sizes, _ZERO_OFFSETS[form])


def _integers(name: str, parts: list[StoredTensor], sizes: set[int], offset: int) -> PackedTensor:
    refusal = mismatched("packed integers of one group_size in its config", *parts)
    if len(parts) < 3 or any(len(part.shape) != 2 or not part.size for part in parts[:3]):
        raise refusal
    codes, scales, zeros, *order = parts
    groups, rows = scales.shape
    bits, spare = divmod(32 * zeros.shape[1], rows)
    if spare or bits > 8 or 32 * codes.shape[0] % bits:
        raise refusal
    columns = 32 * codes.shape[0] // bits
    lengths = {min(size, columns) if size > 0 else columns for size in sizes}
    fitting = [size for size in lengths if -(-columns // size) == groups]
    if (
        len(fitting) != 1
        or (codes.dtype, zeros.dtype) != ("I32", "I32")
        or scales.dtype not in QUANTIZABLE
        or (codes.shape[1], zeros.shape[0]) != (rows, groups)
        or any((part.dtype, part.shape) != ("I32", (columns,)) for part in order)
    ):
        raise refusal
    return packed(name, (rows, columns), ColumnIntegers(bits, fitting[0], offset), *parts)
