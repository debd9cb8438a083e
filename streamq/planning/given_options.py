"""The options that decide a job's bytes, as the user gave them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

from streamq.containers.locations import Location

_Item = TypeVar("_Item", bound=Location)


@dataclass(frozen=True)
class Options:
    """Each is a keyword of `quantize` and `plan`, and a flag; a test holds the four together."""

    to: str | None = None
    bits: int | None = None
    group_size: int | None = None
    size: int | str | None = None
    bpw: float | str | None = None
    method: str | None = None
    shard_size: int | str | None = None
    recipe: Location | Sequence[Location] = ()
    rule: str | Sequence[str] = ()
    family: Location | None = None
    emit: str | Sequence[str] = ()
    imatrix: Location | None = None
    text: Location | None = None
    iters: int | None = None
    tokens: int | None = None
    tensor_type: str | Sequence[str] = ()
    tensor_type_file: Location | Sequence[Location] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    pure: bool = False
    pre_tokenizer: str | None = None
    replace_non_finite: bool = False
    # Only their names count, which may imply the target.
    source: Location | None = None
    output: Location | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    @property
    def budget(self) -> str | None:
        """The flag that gives one."""
        if self.size is not None:
            return "--size"
        return None if self.bpw is None else "--bpw"


def several(value: _Item | Sequence[_Item] | None) -> Sequence[_Item]:
    if isinstance(value, str | os.PathLike):
        return [value]
    return value or ()
