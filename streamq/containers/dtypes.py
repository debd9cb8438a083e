"""Element types, under their safetensors names."""

import importlib
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Buffer: TypeAlias = bytes | bytearray | Bytes
Floats = NDArray[np.float32]
Shape = tuple[int, ...]

_TYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}

NUMPY_NAMES = {dtype: name for dtype, (name, _) in _TYPES.items()}
ITEM_SIZES = {dtype: size for dtype, (_, size) in _TYPES.items()}
QUANTIZABLE = ("BF16", "F16", "F32")


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if not hasattr(np, NUMPY_NAMES[dtype]):
        importlib.import_module("ml_dtypes")  # Only on demand: it takes most of a second.
    return np.dtype(NUMPY_NAMES[dtype])


def byte_size(dtype: str, shape: Shape) -> int:
    return ITEM_SIZES[dtype] * math.prod(shape)


def widen(data: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return data.view(numpy_dtype(dtype)).astype(np.float32, copy=False)


def narrow(values: Floats, dtype: str) -> Bytes:
    """Rounds to nearest, ties to even."""
    if dtype == "BF16":
        if np.isnan(values.max(initial=0)):  # Rounding could carry its payload into zero.
            values = np.where(np.isnan(values), np.float32(np.nan), values)
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(numpy_dtype(dtype), copy=False).view(np.uint8)


def unravel(index: int, shape: Shape) -> Shape:
    position = []
    for length in reversed(shape):
        index, place = divmod(index, length)
        position.append(place)
    return tuple(reversed(position))
