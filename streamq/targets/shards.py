"""Spreads tensors over safetensors shards, named and indexed as transformers does it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from streamq.checkpoints.side_files import INDEX
from streamq.containers.dtypes import Shape, byte_size
from streamq.containers.safetensors_file import StoredTensor, lay_out
from streamq.errors import InputError
from streamq.targets.target import Decision, Files, WeightFile


class Constant(NamedTuple):
    """A small tensor that the plan knows, such as a shape. To the engine it is part of a header."""

    name: str
    dtype: str
    shape: Shape
    data: bytes


def fill_shards(sizes: Sequence[int], shard_size: int) -> list[range]:
    """The tensors of each shard, which exceeds `shard_size` only if one alone does."""
    starts, filled = [0], 0
    for index, size in enumerate(sizes):
        if filled and size and filled + size > shard_size:
            starts.append(index)
            filled = 0
        filled += size
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def shard(
    decisions: Sequence[Decision],
    part_name: Callable[[str, str], str],
    shard_size: int,
    metadata: dict[str, str],
    constants: Callable[[Decision], Iterable[Constant]] = lambda _: (),
) -> Files:
    """A tensor's parts and constants share a shard."""
    groups = [
        [
            (part_name(d.tensor.name, suffix) if suffix else d.tensor.name, dtype, shape)
            for suffix, dtype, shape in d.codec.parts(d.dtype, d.tensor.shape)
        ]
        for d in decisions
    ]
    sizes = [sum(byte_size(dtype, shape) for _, dtype, shape in group) for group in groups]
    shards = fill_shards(sizes, shard_size)

    files = []
    placed: dict[str, StoredTensor] = {}
    for number, own in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = f"model{numbering}.safetensors"
        known = {each.name: each for index in own for each in constants(decisions[index])}
        contents = (part for index in own for part in groups[index])
        header, tensors = lay_out(file, contents, metadata, (each[:3] for each in known.values()))
        size = len(header) + sum(each.size for each in tensors)
        header += b"".join(known[each.name].data for each in tensors[: len(known)])
        files.append(WeightFile(file, header, size))
        for stored in tensors:
            if placed.setdefault(stored.name, stored) is not stored:
                raise InputError(
                    f"Two tensors of the output would be named {stored.name}: the source has one, "
                    "and quantizing another makes one. Rename it in the source."
                )

    index = {
        "metadata": {"total_size": sum(tensor.size for tensor in placed.values())},
        "weight_map": {name: placed[name].file for name in sorted(placed)},
    }
    places = [tuple(placed[name] for name, _, _ in group) for group in groups]
    return Files(files, places, {INDEX: msgspec.json.format(msgspec.json.encode(index)) + b"\n"})
