"""Rows of a tile, and the transposition between them and blocks in memory."""

from typing import Any

from llvmlite import ir
from numba import float32, types, uint32
from numba.core import cgutils
from numba.extending import intrinsic

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.simd import _pointer, load
from streamq.codecs.kernels.vector_type import Vector, shuffle

ROW = 4 * LANES  # Bytes.

_CHUNK = Vector(types.uint32, 4)
_ROWS = types.UniTuple(Vector(types.uint32, LANES), 4)


@inlined
def row(tile: Any, number: int) -> Any:
    return load(tile, ROW * number, float32, LANES)


@inlined
def bits_row(tile: Any, number: int) -> Any:
    return load(tile, ROW * number, uint32, LANES)


def _mix(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks)
    return builder.shuffle_vector(left, right, mask)


def _transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Each 4 x 4 square by itself, since moves within 128 bits are cheap on every CPU."""

    def mix(left: Any, right: Any, *pattern: int) -> Any:
        return _mix(builder, left, right, [at + i for at in range(0, LANES, 4) for i in pattern])

    result = []
    for i in (0, 2):
        zipped = i, LANES + i, i + 1, LANES + i + 1
        upper, lower = mix(rows[0], rows[1], *zipped), mix(rows[2], rows[3], *zipped)
        result += [mix(upper, lower, j, j + 1, LANES + j, LANES + j + 1) for j in (0, 2)]
    return result


def _chunk_pointers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    start, stride = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    offsets = [builder.add(start, builder.mul(stride, stride.type(n))) for n in range(LANES)]
    access = types.none(signature.args[0], types.intp)
    return [_pointer(context, builder, access, (args[0], at), _CHUNK) for at in offsets]


def _rows_at(context: Any, builder: Any, pointers: list[Any]) -> Any:
    rows = []
    for first in range(4):
        pieces = [builder.load(pointer, align=1) for pointer in pointers[first::4]]
        while len(pieces) > 1:
            both = list(range(2 * pieces[0].type.count))
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [_mix(builder, a, b, both) for a, b in pairs]
        rows += pieces
    return context.make_tuple(builder, _ROWS, _transpose(builder, rows))


def _entries(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """For each lane, a pointer to the entry of a table whose number the lane holds."""
    table = context.make_array(signature.args[0])(context, builder, args[0])
    pointers = []
    for lane in range(LANES):
        number = builder.extract_element(args[1], ir.IntType(32)(lane))
        number = builder.zext(number, table.nitems.type)
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, number, table.nitems)
        pointers.append(builder.gep(table.data, [number]))
    return pointers


@intrinsic
def look_up(_typing: Any, table: Any, numbers: Any) -> Any:
    """Each lane's entry, widened to a word."""
    result = Vector(types.uint32, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words, word = ir.Constant(context.get_value_type(result), ir.Undefined), ir.IntType(32)
        for lane, pointer in enumerate(_entries(context, builder, signature, args)):
            entry = builder.zext(builder.load(pointer), word)
            words = builder.insert_element(words, entry, word(lane))
        return words

    return result(table, numbers), emit


@intrinsic
def gather_at(_typing: Any, table: Any, numbers: Any) -> Any:
    """Four rows of words. Each lane has the 16 bytes that begin with its entry."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chunk = context.get_value_type(_CHUNK).as_pointer()
        entries = _entries(context, builder, signature, args)
        return _rows_at(context, builder, [builder.bitcast(each, chunk) for each in entries])

    return _ROWS(table, numbers), emit


@intrinsic
def gather(_typing: Any, data: Any, offset: Any, stride: Any) -> Any:
    """Four rows of words. Lane n has the 16 bytes at `offset + n * stride`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _rows_at(context, builder, _chunk_pointers(context, builder, signature, args))

    return _ROWS(data, offset, stride), emit


@intrinsic
def scatter(_typing: Any, data: Any, offset: Any, stride: Any, rows: Any) -> Any:
    """The reverse of `gather`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        squares = _transpose(builder, [builder.extract_value(args[3], i) for i in range(4)])
        for n, pointer in enumerate(_chunk_pointers(context, builder, signature, args)):
            chunk = shuffle(builder, squares[n % 4], range(n - n % 4, n - n % 4 + 4))
            builder.store(chunk, pointer, align=1)
        return context.get_dummy_value()

    return types.none(data, offset, stride, rows), emit
