"""The proof that a piece was made."""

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


Receipts = dict[int, Receipt]
