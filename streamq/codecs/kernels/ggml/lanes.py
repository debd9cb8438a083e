"""Rows of a tile, and the transposition between them and blocks in memory."""

from typing import Any

from llvmlite import ir
from numba import float32, types, uint32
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


@intrinsic
def gather(_typing: Any, data: Any, offset: Any, stride: Any) -> Any:
    """Four rows of words. Lane n has the 16 bytes at `offset + n * stride`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _chunk_pointers(context, builder, signature, args)
        rows = []
        for first in range(4):
            pieces = [builder.load(pointer, align=1) for pointer in pointers[first::4]]
            while len(pieces) > 1:
                both = list(range(2 * pieces[0].type.count))
                pieces = [
                    _mix(builder, a, b, both)
                    for a, b in zip(pieces[::2], pieces[1::2], strict=True)
                ]
            rows += pieces
        return context.make_tuple(builder, _ROWS, _transpose(builder, rows))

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
