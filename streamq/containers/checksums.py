"""XXH3-64. It finds accidents at memory speed; it does not stop forgery."""

from collections.abc import Iterable

import xxhash

from streamq.containers.dtypes import Buffer


def checksum(data: Buffer | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)  # type: ignore[arg-type]


def combined_checksum(checksums: Iterable[str]) -> str:
    return checksum("".join(checksums).encode())
