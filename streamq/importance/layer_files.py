"""One file for each layer: its importance, and the probes as they left it.

A file is a checksum of the rest, the header's length, a JSON header, rows of BF16 and then the
probes in F32.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes, Floats, Shape, narrow
from streamq.containers.limits import JSON_ERRORS
from streamq.importance.imatrix_names import ImatrixSlot

VERSION = 1  # Raise it whenever the same weights would give another estimate.
_CHECKSUM, _PREFIX = 16, 24
_SMALLEST, _LARGEST = 1e-20, 1e20
_VALUES_AT_ONCE = 1 << 16
_FLOOR = 1e-4  # Of a row's median. A channel that no probe woke is rare, not dead.


class Table(msgspec.Struct, frozen=True, array_like=True):
    offset: int  # From the end of the header.
    matrices: int
    columns: int


class _Header(msgspec.Struct, frozen=True):
    version: int
    origin: str  # Of all that the layer was computed from.
    tables: dict[str, Table]
    state: dict[str, tuple[int, Shape]]


class LayerFile(NamedTuple):
    start: int  # Of the body.
    body: Bytes
    tables: dict[str, Table]
    state: dict[str, Floats]


def pack(
    origin: str,
    slots: Mapping[str, ImatrixSlot],
    importance: Mapping[str, Floats],
    state: Mapping[str, Floats],
) -> bytearray:
    body, tables, offsets = bytearray(), {}, {}
    for key, slot in slots.items():
        rows = importance[key]
        assert rows.shape == (slot.matrices, slot.columns)
        if id(rows) not in offsets:  # The experts' gates and ups share theirs.
            offsets[id(rows)] = len(body)
            step = max(1, _VALUES_AT_ONCE // slot.columns)
            for first in range(0, len(rows), step):
                body += narrow(_usable(rows[first : first + step]).ravel(), "BF16").data
        tables[slot.name] = Table(offsets[id(rows)], slot.matrices, slot.columns)
    places = {}
    for name, values in state.items():
        places[name] = len(body), values.shape
        body += values.astype("<f4", copy=False).tobytes()
    return _sealed(_Header(VERSION, origin, tables, places), body)


def without_probes(data: bytes, origin: str) -> bytearray:
    """All that rounding needs of a file. Nothing, if it is damaged."""
    if not (header := _header_of(data)) or not (file := unpack(data, header.origin)):
        return bytearray()
    end = min((offset for offset, _ in header.state.values()), default=file.body.size)
    return _sealed(_Header(VERSION, origin, header.tables, {}), bytearray(file.body[:end].data))


def _sealed(fields: _Header, body: bytearray) -> bytearray:
    header = msgspec.json.encode(fields)
    header += b" " * (-len(header) % 8)
    body[:0] = bytes(_CHECKSUM) + len(header).to_bytes(_PREFIX - _CHECKSUM, "little") + header
    body[:_CHECKSUM] = checksum(memoryview(body)[_CHECKSUM:]).encode()
    return body


def _usable(rows: Floats) -> Floats:
    rows = np.fmin(np.fmax(rows, _SMALLEST), _LARGEST)
    middle = rows.shape[1] // 2
    floored: Floats = np.maximum(rows, _FLOOR * np.partition(rows, middle)[:, middle, None])
    return floored


def are_plausible(rows: Floats) -> NDArray[np.bool]:
    """Not where the probes had overflowed, or had died out."""
    peaks: Floats = rows.max(axis=-1)
    return (peaks > 2 * _SMALLEST) & (peaks < _LARGEST / 2)


def _start_of_body(data: bytes | bytearray) -> int:
    return _PREFIX + int.from_bytes(data[_CHECKSUM:_PREFIX], "little")


def _header_of(data: bytes | bytearray) -> _Header | None:
    try:
        return msgspec.json.decode(data[_PREFIX : _start_of_body(data)], type=_Header)
    except JSON_ERRORS:
        return None


def unpack(data: bytes | bytearray, origin: str) -> LayerFile | None:
    """None if it is torn or damaged, or is of other weights or another version."""
    if data[:_CHECKSUM] != checksum(memoryview(data)[_CHECKSUM:]).encode():
        return None
    start, header = _start_of_body(data), _header_of(data)
    if not header or (header.version, header.origin) != (VERSION, origin):
        return None
    body = np.frombuffer(data, np.uint8, offset=start)
    state = {
        name: np.frombuffer(data, "<f4", math.prod(shape), start + offset).reshape(shape).copy()
        for name, (offset, shape) in header.state.items()
    }
    return LayerFile(start, body, header.tables, state)
