"""The search of the float codecs, whose scales are so few that it tries the neighbours in turn."""

from typing import Any

from numba import float32, int32, int64, types, uint8, uint32

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.minifloats import round_to_code, widen_e4m3
from streamq.codecs.kernels.search.tile import (
    LARGEST,
    TILE_BYTES,
    read_importance,
    read_tile,
    total_of,
    write_codes,
)
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    load,
    multiply_add,
    scratch,
    select,
    splat,
    store,
)
from streamq.codecs.kernels.vector_type import maximum, minimum

_MOVES = types.Array(types.int32, 1, "C", readonly=True)
_INFINITY = float("inf")


@inlined
def _scales(stored: Any, global_scale: Any, powers: bool) -> Any:
    if powers:
        return bitcast(maximum(stored << 23, 1 << 22), float32)
    return widen_e4m3(convert(stored, uint8)) / global_scale


@specialized(READ, WRITE, WRITE, READ, READ, int64, int64, _MOVES, float32)
def float_search(kind: int, bits: int, powers: bool) -> Kernel:
    """The kernel takes whole tiles and what `float_encoder` made of them.

    It adds each of `moves` to the scale bytes, and returns the sum of squared errors.
    """
    top = 6.0 if bits == 4 else 448.0
    first_byte, last_byte = (0, 254) if powers else (1, 126)  # Neither zero nor NaN.
    largest = LARGEST[kind]

    def search(
        source: Any,
        packed: Any,
        scales: Any,
        given: Any,
        tempered: Any,
        skipped: int,
        size: int,
        moves: Any,
        global_scale: Any,
    ) -> float:
        values, places = scratch(TILE_BYTES), scratch(TILE_BYTES)
        weights, importance = scratch(TILE_BYTES), scratch(TILE_BYTES)
        zero = splat(0.0, float32, LANES)
        one, error = zero + 1.0, 0.0
        for first in range(0, scales.size, LANES):
            read_tile(source, first, size, kind, values)
            read_importance(given, skipped + first, size, importance)
            read_importance(tempered, skipped + first, size, weights)
            start = best = convert(load(scales, first, uint8, LANES), int32)
            # In units of the scale that came in, so that no square overflows or vanishes.
            per_unit = one / _scales(maximum(start, first_byte), global_scale, powers)
            for n in range(size):
                store(places, ROW * n, absolute(row(values, n)) * per_unit)

            least = bound = zero
            for n in range(len(moves) + 1):
                stored = (
                    minimum(maximum(start + moves[n - 1], first_byte), last_byte) if n else start
                )
                scale = _scales(stored, global_scale, powers)
                step = scale * per_unit
                inverse, cost, strict = one / step, zero, zero
                for i in range(size):
                    place = row(places, i)
                    miss = round_to_code(minimum(place * inverse, top), bits)[1] * step - place
                    cost = multiply_add(miss * miss, row(weights, i), cost)
                    strict = multiply_add(miss * miss, row(importance, i), strict)
                if n:
                    better = (cost < least) & (strict < bound) & (scale * top < largest)
                    least, best = select(better, cost, least), select(better, stored, best)
                else:
                    least, bound = cost, strict

            store(scales, first, convert(best, uint8))
            scale, squares = _scales(best, global_scale, powers), zero
            divisor = select(scale == 0.0, _INFINITY, scale)
            for n in range(size):
                value = row(values, n)
                words, kept = round_to_code(minimum(absolute(value) / divisor, top), bits)
                store(places, ROW * n, words | (bitcast(value, uint32) >> 31 << (bits - 1)))
                miss = kept * scale - absolute(value)
                squares = multiply_add(miss, miss, squares)
            write_codes(places, size, bits, packed, first)
            error += total_of(squares)
        return error

    return search
