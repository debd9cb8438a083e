"""Products of int16 vectors. Each CPU's instructions give the integers that the plain forms do.

LLVM does not find those instructions by itself, so they are named.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamq.codecs.kernels.compiler import has_feature, is_arm
from streamq.codecs.kernels.vector_type import Vector, shuffle

# The lanes of a register, and the instructions for a rounded product and for sums of pairs.
_NATIVE: tuple[int, str | None, str | None] = (8, None, None)
if is_arm():
    _NATIVE = 8, "aarch64.neon.sqrdmulh.v8i16", None
elif has_feature("avx512bw"):
    _NATIVE = 32, "x86.avx512.pmul.hr.sw.512", "x86.avx512.pmaddw.d.512"
elif has_feature("avx2"):
    _NATIVE = 16, "x86.avx2.pmul.hr.sw", "x86.avx2.pmadd.wd"
_LANES, _PRODUCT, _PAIR_SUMS = _NATIVE

PAIRS = 16 if _LANES == 32 else 8  # Taken at once. With more, a loop's sums would leave registers.
SUM_LANES = PAIRS if _PAIR_SUMS else 2 * PAIRS


def _by_register(builder: Any, name: str, args: Any, result: Any) -> Any:
    pieces = []
    for at in range(0, args[0].type.count, _LANES):
        own = [shuffle(builder, each, range(at, at + _LANES)) for each in args]
        kind = ir.FunctionType(result, [each.type for each in own])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
        pieces.append(builder.call(function, own))
    while len(pieces) > 1:
        count = 2 * pieces[0].type.count
        both = ir.Constant(ir.VectorType(ir.IntType(32), count), list(range(count)))
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [builder.shuffle_vector(low, high, both) for low, high in pairs]
    return pieces[0]


def _wide_product(builder: Any, args: Any) -> Any:
    wide = ir.VectorType(ir.IntType(32), args[0].type.count)
    return builder.mul(builder.sext(args[0], wide), builder.sext(args[1], wide))


@intrinsic
def times_fraction(_typing: Any, vector: Any, fraction: Any) -> Any:
    """vector * fraction / 2**15, rounded half up. CPUs differ if both are -2**15."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if _PRODUCT:
            return _by_register(builder, _PRODUCT, args, ir.VectorType(ir.IntType(16), _LANES))
        product = _wide_product(builder, args)
        half, shift = (ir.Constant(product.type, [n] * vector.lanes) for n in (2**14, 15))
        return builder.trunc(builder.ashr(builder.add(product, half), shift), args[0].type)

    return vector(vector, fraction), emit


@intrinsic
def add_products(_typing: Any, sums: Any, left: Any, right: Any) -> Any:
    """`sums` are SUM_LANES of int32, in the form that the CPU adds to best."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if _PAIR_SUMS:
            words = ir.VectorType(ir.IntType(32), _LANES // 2)
            return builder.add(args[0], _by_register(builder, _PAIR_SUMS, args[1:], words))
        return builder.add(args[0], _wide_product(builder, args[1:]))

    return sums(sums, left, right), emit


@intrinsic
def by_pair(_typing: Any, sums: Any) -> Any:
    """What `add_products` has summed for each pair of lanes."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if _PAIR_SUMS:
            return args[0]
        return builder.add(*(shuffle(builder, args[0], range(n, SUM_LANES, 2)) for n in (0, 1)))

    return Vector(types.int32, PAIRS)(sums), emit
