"""The proof that a piece was made."""

from collections.abc import Iterator, MutableMapping

import msgspec

from streamq.containers.folder import Span


class Receipt(msgspec.Struct, frozen=True, array_like=True, gc=False):
    piece: int
    source_bytes: int
    read: tuple[str, ...]  # A checksum for each span that was read,
    wrote: tuple[str, ...]  # and for each part that was written.
    squared_error: float
    squared_values: float
    staged: Span | None = None  # Where a cluster worker left the parts, one after another.
    replaced: int = 0  # Values that were NaN or infinite.


class Receipts(MutableMapping[int, Receipt]):
    """By piece number. Kept encoded, which takes a third of the memory."""

    _decode = msgspec.msgpack.Decoder(Receipt).decode

    def __init__(self) -> None:
        self._encoded: dict[int, bytes] = {}

    def __getitem__(self, piece: int) -> Receipt:
        return self._decode(self._encoded[piece])

    def __setitem__(self, piece: int, receipt: Receipt) -> None:
        self._encoded[piece] = msgspec.msgpack.encode(receipt)

    def __delitem__(self, piece: int) -> None:
        del self._encoded[piece]

    def __contains__(self, piece: object) -> bool:
        return piece in self._encoded

    def __iter__(self) -> Iterator[int]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)
