"""Typed GGUF metadata values."""

import enum
import struct
from collections.abc import Iterable
from typing import Any

import msgspec


class ValueType(enum.IntEnum):
    U8 = 0
    I8 = 1
    U16 = 2
    I16 = 3
    U32 = 4
    I32 = 5
    F32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    U64 = 10
    I64 = 11
    F64 = 12


_CODES = {
    ValueType.U8: "B",
    ValueType.I8: "b",
    ValueType.U16: "H",
    ValueType.I16: "h",
    ValueType.U32: "I",
    ValueType.I32: "i",
    ValueType.F32: "f",
    ValueType.BOOL: "?",
    ValueType.U64: "Q",
    ValueType.I64: "q",
    ValueType.F64: "d",
}
FIXED_SIZES = {kind: struct.calcsize(f"<{code}") for kind, code in _CODES.items()}
LENGTH = struct.Struct("<Q")
ARRAY_START = struct.Struct("<IQ")


class Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Held as the file holds it, so that it round-trips exactly and costs nothing until used."""

    kind: ValueType
    encoded: bytes

    @property
    def item_kind(self) -> ValueType | None:
        return (
            ValueType(ARRAY_START.unpack_from(self.encoded)[0])
            if self.kind == ValueType.ARRAY
            else None
        )

    @property
    def count(self) -> int:
        """The length of an array, without decoding it; 1 for anything else."""
        return ARRAY_START.unpack_from(self.encoded)[1] if self.kind == ValueType.ARRAY else 1

    @property
    def value(self) -> Any:
        """An int, float, bool, str or list, decoded anew each time."""
        return _decode(self.kind, 1, self.encoded, 0)[0][0]

    def __repr__(self) -> str:
        if self.item_kind is None:
            return f"<{self.kind.name} {self.value!r}>"
        shown = self.value if self.count <= 8 else f"[{self.count:,} items]"
        return f"<array of {self.item_kind.name} {shown}>"


def _decode(kind: int, count: int, data: bytes, at: int) -> tuple[list[Any], int]:
    items: list[Any] = []
    if kind == ValueType.STRING:
        for _ in range(count):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(data, at)[0]
            # Some vocabularies hold bytes that are not UTF-8.
            items.append(data[start:at].decode(errors="surrogateescape"))
    elif kind == ValueType.ARRAY:
        for _ in range(count):
            item_kind, length = ARRAY_START.unpack_from(data, at)
            inner, at = _decode(item_kind, length, data, at + ARRAY_START.size)
            items.append(inner)
    else:
        items += struct.unpack_from(f"<{count}{_CODES[ValueType(kind)]}", data, at)
        at += count * FIXED_SIZES[ValueType(kind)]
    return items, at


def _encode(kind: ValueType, items: list[Any]) -> bytes:
    if kind == ValueType.STRING:
        texts = (item.encode(errors="surrogateescape") for item in items)
        return b"".join([LENGTH.pack(len(text)) + text for text in texts])
    if kind == ValueType.ARRAY:
        return b"".join(item.encoded for item in items)
    try:
        return struct.pack(f"<{len(items)}{_CODES[kind]}", *items)
    except (struct.error, OverflowError):
        shown = repr(items[0]) if len(items) == 1 else "an item of the array"
        raise ValueError(f"{shown} cannot be stored as {kind.name}") from None


def scalar(kind: ValueType, item: float | str) -> Value:
    """Like every constructor here, raises ValueError for a number that does not fit."""
    return Value(kind, _encode(kind, [item]))


def array(kind: ValueType, items: Iterable[Any]) -> Value:
    """The items are plain, except that those of an array of arrays are `Value`s."""
    listed = list(items)
    return Value(ValueType.ARRAY, ARRAY_START.pack(kind, len(listed)) + _encode(kind, listed))


def u16(item: int) -> Value:
    return scalar(ValueType.U16, item)


def u32(item: int) -> Value:
    return scalar(ValueType.U32, item)


def i32(item: int) -> Value:
    return scalar(ValueType.I32, item)


def f32(item: float) -> Value:
    return scalar(ValueType.F32, item)


def boolean(item: bool) -> Value:
    return scalar(ValueType.BOOL, item)


def string(item: str) -> Value:
    return scalar(ValueType.STRING, item)


def i32s(items: Iterable[int]) -> Value:
    return array(ValueType.I32, items)


def f32s(items: Iterable[float]) -> Value:
    return array(ValueType.F32, items)


def booleans(items: Iterable[bool]) -> Value:
    return array(ValueType.BOOL, items)


def strings(items: Iterable[str]) -> Value:
    return array(ValueType.STRING, items)
