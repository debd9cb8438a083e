"""Kernels for E4M3fn matrices with a scale for each rectangular block. One also encodes int8."""

from typing import Any

from numba import float32, float64, int32, intp, uint8, uint32

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import (
    BF16,
    E4M3_FROM_PEAK,
    E4M3_GIVEN,
    F32,
    INT8_FROM_PEAK,
    RUN,
    STEP,
)
from streamq.codecs.kernels.floats import (
    load_factor,
    load_one,
    load_run,
    prefetch_step,
    store_one,
    store_pairs,
    store_run,
)
from streamq.codecs.kernels.minifloats import (
    E4M3_GAIN,
    load_codes,
    load_e4m3_pairs,
    round_to_code,
    widen_e4m3,
)
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    fold_max,
    fold_sum,
    lane,
    load,
    multiply_add,
    round_to_even,
    scratch,
    splat,
    store,
)
from streamq.codecs.kernels.stored_scales import stored_scales
from streamq.codecs.kernels.vector_type import maximum, minimum

_INFINITY = float("inf")
_LARGEST = 448.0
_INT8_STEPS = 127.5  # From zero to a peak.
_RUN_BYTES = 4 * RUN


@inlined
def _load_tail(source: Any, index: int, count: int, spare: Any, kind: int) -> Any:
    """Less than a run. `spare` is zero past `count`, which is the same in every row."""
    size = 4 if kind == F32 else 2
    for byte in range(count * size):
        store(spare, byte, load(source, index * size + byte, uint8, 1))
    return load_run(spare, 0, kind)


@inlined
def _encode_run(values: Any, scale: Any, error: Any, energy: Any) -> Any:
    """The codes, and both sums with these values added."""
    sizes = absolute(values)
    words, kept = round_to_code(minimum(sizes / scale, _LARGEST), 8)
    miss = kept * scale - sizes
    codes = convert(words | ((bitcast(values, uint32) >> 24) & 0x80), uint8)
    return codes, multiply_add(miss, miss, error), multiply_add(values, values, energy)


@inlined
def _encode_int8_run(values: Any, scale: Any, error: Any, energy: Any) -> Any:
    kept = round_to_even(maximum(minimum(values / scale, 127.0), -128.0))
    miss = kept * scale - values
    codes = convert(convert(kept, int32), uint8)
    return codes, multiply_add(miss, miss, error), multiply_add(values, values, energy)


@specialized(READ, WRITE, WRITE, intp, intp, intp)
def block_encoder(kind: int, form: int = E4M3_FROM_PEAK) -> Kernel:
    """`width` divides `columns`. The kernel returns the sums of squared errors and weights.

    With `E4M3_GIVEN`, it reads one float32 from `scales` for all blocks.
    """
    size = 4 if kind == F32 else 2
    encode_run = _encode_int8_run if form == INT8_FROM_PEAK else _encode_run
    largest = _INT8_STEPS if form == INT8_FROM_PEAK else _LARGEST

    def encode(
        source: Any, codes: Any, scales: Any, columns: int, height: int, width: int
    ) -> tuple[float, float]:
        spare, spare_codes = scratch(_RUN_BYTES), scratch(RUN)
        rows, across, tail = source.size // size // columns, columns // width, width % RUN
        total_error = total_energy = splat(0.0, float64, RUN)
        for block in range((rows + height - 1) // height * across):
            top = block // across * height
            first, stop = top * columns + block % across * width, min(top + height, rows) * columns
            ahead = width if (block + 1) % across else (height - 1) * columns + width

            if form == E4M3_GIVEN:
                scale = load_one(scales, 0, F32)
            else:
                peak = splat(0.0, float32, RUN)
                for start in range(first, stop, columns):
                    end = start + width - tail
                    for index in range(start, end, RUN):
                        peak = maximum(absolute(load_run(source, index, kind)), peak)
                    if tail:
                        peak = maximum(absolute(_load_tail(source, end, tail, spare, kind)), peak)
                stored, steps = stored_scales(fold_max(peak, 1), largest, kind)
                store_one(scales, block, lane(stored, 0), kind)
                scale = lane(steps, 0)

            error = splat(0.0, float32, RUN)
            energy = error
            for start in range(first, stop, columns):
                end = start + width - tail
                for index in range(start, end, RUN):
                    prefetch_step(source, index + ahead, kind)  # The next block.
                    values = load_run(source, index, kind)
                    run, error, energy = encode_run(values, scale, error, energy)
                    store(codes, index, run)
                if tail:
                    values = _load_tail(source, end, tail, spare, kind)
                    run, error, energy = encode_run(values, scale, error, energy)
                    store(spare_codes, 0, run)
                    for place in range(tail):
                        store(codes, end + place, load(spare_codes, place, uint8, 1))
            total_error = total_error + convert(error, float64)
            total_energy = total_energy + convert(energy, float64)
        return lane(fold_sum(total_error, 1), 0), lane(fold_sum(total_energy, 1), 0)

    return encode


@specialized(READ, READ, WRITE, intp, intp, intp, intp)
def block_decoder(target: int) -> Kernel:
    """The kernel takes float32 scales."""

    def decode(
        codes: Any, scales: Any, decoded: Any, columns: int, height: int, width: int, first_row: int
    ) -> None:
        across = (columns + width - 1) // width
        for row in range(codes.size // columns):
            first_scale, row_end = (first_row + row) // height * across, (row + 1) * columns
            index = row * columns
            for block in range(across):
                scale = load_factor(scales, first_scale + block, F32)
                end = min(index + width, row_end)
                factor = scale * float32(E4M3_GAIN)  # Exact, unless it overflows.
                if target != BF16:
                    while index + RUN <= end:
                        store_run(decoded, index, load_codes(codes, index, 8) * scale, target)
                        index += RUN
                elif abs(factor) < _INFINITY:
                    while index + STEP <= end:
                        even, odd = load_e4m3_pairs(codes, index)
                        store_pairs(decoded, index, even * factor, odd * factor)
                        index += STEP
                while index < end:
                    value = widen_e4m3(load(codes, index, uint8, 1)) * scale
                    store_run(decoded, index, value, target)
                    index += 1

    return decode
