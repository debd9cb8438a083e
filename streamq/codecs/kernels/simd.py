"""Operations on vectors: memory, conversions and moves between lanes.

Memory is always a flat uint8 array with a byte offset, since tensors in a file need not be
aligned. Lane counts must be constants.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.vector_type import (
    Emit,
    Vector,
    as_vector,
    at_least,
    at_most,
    bound,
    instruction,
    shuffle,
)

ROUNDER = 1.5 * 2**23  # Adding it rounds to even, and leaves the integer in the low bits.


def _pointer(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    if context.enable_boundscheck:
        last = builder.add(offset, offset.type(vector.lanes * vector.element.bitwidth // 8 - 1))
        for index in (offset, last):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    address = builder.gep(array.data, [offset])
    return builder.bitcast(address, context.get_value_type(vector).as_pointer())


@intrinsic(prefer_literal=True)
def scratch(_typing: Any, size: Any) -> Any:
    """Zeroed bytes on the stack."""
    kind = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        count, one = (context.get_constant(types.intp, n) for n in (size.literal_value, 1))
        data = cgutils.alloca_once(builder, ir.IntType(8), size=size.literal_value)
        data.align = 64
        cgutils.memset(builder, data, count, 0)
        array = context.make_array(kind)(context, builder)
        context.populate_array(
            array, data=data, shape=[count], strides=[one], itemsize=one, meminfo=None
        )
        return array._getvalue()

    return kind(size), emit


@intrinsic(prefer_literal=True)
def load(_typing: Any, data: Any, offset: Any, element: Any, lanes: Any) -> Any:
    vector = Vector(element.instance_type, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, vector), align=1)

    return vector(data, offset, element, lanes), emit


@intrinsic
def store(_typing: Any, data: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, signature, args, vector), align=1)
        return context.get_dummy_value()

    return types.none(data, offset, vector), emit


@intrinsic
def prefetch(_typing: Any, data: Any, offset: Any) -> Any:
    """Start loading a cache line. An offset past the end is harmless."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array = context.make_array(data)(context, builder, args[0])
        address, word = builder.gep(array.data, [args[1]]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])  # Read, keep close, data.
        return context.get_dummy_value()

    return types.none(data, offset), emit


@intrinsic(prefer_literal=True)
def splat(_typing: Any, value: Any, element: Any, lanes: Any) -> Any:
    vector = Vector(element.instance_type, lanes.literal_value)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[0], value, vector)

    return vector(value, element, lanes), emit


@intrinsic
def splat_like(_typing: Any, vector: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[1], value, vector)

    return vector(vector, value), emit


@intrinsic
def select(_typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else otherwise

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(
            args[0],
            as_vector(context, builder, args[1], chosen, vector),
            as_vector(context, builder, args[2], otherwise, vector),
        )

    return vector(mask, chosen, otherwise), emit


@intrinsic
def bitcast(_typing: Any, vector: Any, element: Any) -> Any:
    """The same bits as lanes of another type."""
    wanted = element.instance_type
    result = Vector(wanted, vector.lanes * vector.element.bitwidth // wanted.bitwidth)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(vector, element), emit


@intrinsic
def convert(_typing: Any, vector: Any, element: Any) -> Any:
    """Each lane as another type. Integers widen with zeros; floats meet signed integers."""
    result = Vector(element.instance_type, vector.lanes)
    grows = result.element.bitwidth > vector.element.bitwidth
    name = {
        (False, False): "zext" if grows else "trunc",
        (False, True): "sitofp",
        (True, False): "fptosi",
        (True, True): "fpext" if grows else "fptrunc",
    }[vector.is_float, result.is_float]

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return getattr(builder, name)(args[0], context.get_value_type(result))

    return result(vector, element), emit


@intrinsic
def widen_half_natively(_typing: Any, bits: Any) -> Any:
    """fp16 bit patterns as float32. Only for CPUs that have the instruction."""
    result = Vector(types.float32, bits.lanes)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        halves = builder.bitcast(args[0], ir.VectorType(ir.HalfType(), bits.lanes))
        return builder.fpext(halves, context.get_value_type(result))

    return result(bits), emit


def _call_llvm(name: str, vector: Vector) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [
            as_vector(context, builder, value, given, vector)
            for value, given in zip(args, signature.args, strict=True)
        ]
        kind = ir.FunctionType(values[0].type, [value.type for value in values])
        full_name = f"llvm.{name}.v{vector.lanes}f{vector.element.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), values)

    return emit


@intrinsic
def absolute(_typing: Any, vector: Any) -> Any:
    return vector(vector), _call_llvm("fabs", vector)


@intrinsic
def square_root(_typing: Any, vector: Any) -> Any:
    return vector(vector), _call_llvm("sqrt", vector)


@intrinsic
def round_to_even(_typing: Any, vector: Any) -> Any:
    return vector(vector), _call_llvm("rint", vector)


@intrinsic
def multiply_add(_typing: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Rounded once on every CPU: one without the instruction emulates it."""
    return vector(vector, factor, addend), _call_llvm("fma", vector)


def _folding(combine: Emit) -> Any:
    """Combine a vector's halves until `lanes` are left."""

    def typed(_typing: Any, vector: Any, lanes: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            value, width = args[0], vector.lanes
            while width > lanes.literal_value:
                width //= 2
                low = shuffle(builder, value, range(width))
                high = shuffle(builder, value, range(width, 2 * width))
                value = combine(builder, vector, low, high)
            return value

        return Vector(vector.element, lanes.literal_value)(vector, lanes), emit

    return intrinsic(prefer_literal=True)(typed)


fold_sum = _folding(instruction("fadd", "add"))
fold_min = _folding(bound("<", "minnum"))
fold_max = _folding(bound(">", "maxnum"))


@intrinsic
def lane(_typing: Any, vector: Any, index: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], args[1])

    return vector.element(vector, index), emit


@intrinsic
def unzip(_typing: Any, vector: Any) -> Any:
    """The even lanes and the odd lanes."""
    halves = types.UniTuple(Vector(vector.element, vector.lanes // 2), 2)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        picked = [shuffle(builder, args[0], range(start, vector.lanes, 2)) for start in (0, 1)]
        return context.make_tuple(builder, halves, picked)

    return halves(vector), emit


@inlined
def pair_min(values: Any) -> Any:
    even, odd = unzip(values)
    return at_most(even, odd)


@inlined
def pair_max(values: Any) -> Any:
    even, odd = unzip(values)
    return at_least(even, odd)


@intrinsic(prefer_literal=True)
def restride(_typing: Any, vector: Any, old: Any, new: Any) -> Any:
    """Make each run of `old` lanes `new` long: cut its end, or repeat its last lane."""
    run, wanted = old.literal_value, new.literal_value
    picks = [at + min(i, run - 1) for at in range(0, vector.lanes, run) for i in range(wanted)]

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], picks)

    return Vector(vector.element, len(picks))(vector, old, new), emit
