"""What `report` returns. Its fields are the keys of --json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WrittenReport:
    file: str
    tensors: int
    fallbacks: int
