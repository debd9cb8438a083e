"""A SIMD vector type for numba, with arithmetic operators.

LLVM splits a vector of any length into the registers of the CPU at hand, so a kernel is written
once and never depends on the auto-vectorizer. Each operation is exact IEEE arithmetic in a fixed
order, so every CPU gives the same bytes. A scalar on the right of an operator takes the vector's
element type: nothing widens silently.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from streamq.codecs.kernels.compiler import is_arm


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element = element
        self.lanes = lanes
        super().__init__(name=f"Vector({element}, {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def shuffle(builder: Any, value: Any, lanes: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
    return builder.shuffle_vector(value, value, mask)


def as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    """Pass a vector through, or repeat a scalar in every lane."""
    if isinstance(given, Vector):
        return value
    scalar = context.cast(builder, value, given, wanted.element)
    empty = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return shuffle(builder, first, [0] * wanted.lanes)


Emit = Callable[[Any, Vector, Any, Any], Any]


def instruction(for_floats: str, for_integers: str) -> Emit:
    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        return getattr(builder, for_floats if vector.is_float else for_integers)(left, right)

    return emit


def comparison(symbol: str) -> Emit:
    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        if vector.is_float:
            return builder.fcmp_ordered(symbol, left, right)
        compare = builder.icmp_signed if vector.element.signed else builder.icmp_unsigned
        return compare(symbol, left, right)

    return emit


def extreme(symbol: str) -> Emit:
    """`left` if it wins, else `right`: one instruction on x86, and a NaN on the left loses."""

    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        return builder.select(comparison(symbol)(builder, vector, left, right), left, right)

    return emit


def bound(symbol: str, on_arm: str) -> Emit:
    """As `extreme`, and one instruction on Arm too.

    CPUs differ in the sign of a zero and in what a NaN gives. Neither may reach the output.
    """

    def emit(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        kind = ir.FunctionType(left.type, [left.type, left.type])
        name = f"llvm.{on_arm}.v{left.type.count}f{vector.element.bitwidth}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, name), [left, right]
        )

    return emit if is_arm() else extreme(symbol)


def _register(function: Any, emit: Emit, gives_mask: bool = False) -> None:
    # Lowered in place: an @overload would compile a function of its own for each use.
    @type_callable(function)
    def _type(_context: Any) -> Any:
        def typer(left: Any, right: Any) -> Vector | None:
            if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
                return Vector(types.boolean, left.lanes) if gives_mask else left
            return None

        return typer

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def _lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        return emit(builder, vector, args[0], as_vector(context, builder, args[1], other, vector))


def minimum(left: Any, right: Any) -> Any:
    raise TypeError("only for use in kernels")


def maximum(left: Any, right: Any) -> Any:
    raise TypeError("only for use in kernels")


def at_most(left: Any, right: Any) -> Any:
    raise TypeError("only for use in kernels")


def at_least(left: Any, right: Any) -> Any:
    raise TypeError("only for use in kernels")


_register(operator.add, instruction("fadd", "add"))
_register(operator.sub, instruction("fsub", "sub"))
_register(operator.mul, instruction("fmul", "mul"))
_register(operator.truediv, instruction("fdiv", "udiv"))
_register(operator.and_, instruction("and_", "and_"))
_register(operator.or_, instruction("or_", "or_"))
_register(operator.xor, instruction("xor", "xor"))
_register(operator.lshift, instruction("shl", "shl"))
_register(operator.rshift, instruction("lshr", "lshr"))
_register(operator.lt, comparison("<"), gives_mask=True)
_register(operator.gt, comparison(">"), gives_mask=True)
_register(operator.eq, comparison("=="), gives_mask=True)
_register(minimum, extreme("<"))
_register(maximum, extreme(">"))
_register(at_most, bound("<", "minnum"))
_register(at_least, bound(">", "maxnum"))
