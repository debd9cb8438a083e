"""The records of a Parquet file. Row groups are streamed, since one may be gigabytes."""

import bisect
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from streamq.errors import InputError
from streamq.forward.texts.order import spread
from streamq.forward.texts.records import KEYS, Record, ShapeError, parse_record
from streamq.sizes import MiB

_HELD_BYTES = 16 * MiB
_MOST_HELD_ROWS = 2048
_BATCHES_HELD = 16


def records(stream: BinaryIO, name: str) -> Iterator[Record]:
    try:
        file = pq.ParquetFile(stream, buffer_size=MiB, pre_buffer=False)
        unread = dict.fromkeys(file.schema_arrow.names)  # A message names them too.
        for number, row in _rows(file):
            where = partial("{}, row {:,}".format, name, number + 1)
            try:
                content = parse_record(unread | _without_nulls(row))
            except ShapeError as error:
                raise InputError(f"{where()}: {error}") from None
            if content:
                yield Record(content, where)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{name} does not read as Parquet ({error!s:.200}). Download or write it again."
        ) from None


def _rows(file: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """In rounds that grow, since reaching a row means decoding its group up to there."""
    groups = [file.metadata.row_group(each) for each in range(file.num_row_groups)]
    starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
    row_bytes = 1 + sum(group.total_byte_size for group in groups) // max(1, starts[-1])
    most = max(1, min(_MOST_HELD_ROWS, _HELD_BYTES // row_bytes))
    order, count = spread(starts[-1]), 1
    while numbers := list(itertools.islice(order, count)):
        found: dict[int, dict[str, Any]] = {}
        by_group = itertools.groupby(sorted(numbers), lambda n: bisect.bisect(starts, n) - 1)
        for group, own in by_group:
            found.update(_picked(file, group, starts[group], own, -(-most // _BATCHES_HELD)))
        yield from ((number, found.pop(number)) for number in numbers)
        count = min(most, 64 * count)


def _picked(
    file: Any, group: int, start: int, numbers: Iterator[int], batch_size: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    columns = [name for name in file.schema_arrow.names if name in KEYS]
    if not columns:
        yield from ((number, {}) for number in numbers)
        return
    batches = file.iter_batches(batch_size, [group], columns, use_threads=False)
    end, batch = start, None
    for number in numbers:
        while batch is None or number >= end:
            if (batch := next(batches, None)) is None:
                raise OSError("it has fewer rows than it states")
            start, end = end, end + batch.num_rows
        yield number, batch.slice(number - start, 1).to_pylist(maps_as_pydicts="lossy")[0]


def _without_nulls(value: Any) -> Any:
    """A column of structs gives each row the keys of all rows."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
