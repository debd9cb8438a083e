"""Codes of any width as a little-endian bit stream: eight codes fill `bits` bytes."""

from typing import Any

from numba import uint8, uint16, uint32, uint64

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.simd import bitcast


@inlined
def _join(pairs: Any, half: int, bits: int) -> Any:
    return (pairs & ((1 << half) - 1)) | ((pairs >> half) << bits)


@inlined
def _part(joined: Any, half: int, bits: int) -> Any:
    mask = (1 << bits) - 1
    return (joined & mask) | (((joined >> bits) & mask) << half)


@inlined
def squeeze(pairs: Any, bits: int) -> Any:
    """From two codes in each uint16, to eight codes in the first `bits` of every eight bytes."""
    if bits == 8:
        return bitcast(pairs, uint8)
    fours = _join(bitcast(pairs, uint32), 16, 2 * bits)
    return bitcast(_join(bitcast(fours, uint64), 32, 4 * bits), uint8)


@inlined
def spread(packed: Any, bits: int) -> Any:
    """From eight codes in the first `bits` of every eight bytes, to a code in each byte."""
    if bits == 8:
        return packed
    fours = _part(bitcast(packed, uint64), 32, 4 * bits)
    twos = _part(bitcast(fours, uint32), 16, 2 * bits)
    return bitcast(_part(bitcast(twos, uint16), 8, bits), uint8)
