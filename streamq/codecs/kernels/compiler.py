"""Compiles one specialization of a kernel to machine code."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numba
from numba import types
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from streamq.codecs.kernels.machine_code import Argument, MachineCode, c_parameters
from streamq.errors import StreamqError

READ = types.Array(types.uint8, 1, "C", readonly=True)
WRITE = types.Array(types.uint8, 1, "C")

Kernel = Callable[..., Any]

# Kernels allocate nothing, so they need no reference counts. fastmath stays off: it makes bytes
# depend on the CPU.
_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
_C_TYPES = {"i8": ctypes.c_bool, "i64": ctypes.c_int64, "float": ctypes.c_float}

inlined = register_jitable(forceinline=True, **_OPTIONS)


def target_cpu() -> tuple[str, str, str]:
    """The triple, CPU name and features that kernels are compiled for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def is_arm() -> bool:
    return target_cpu()[0].startswith(("aarch64", "arm64"))


def has_feature(name: str) -> bool:
    return f"+{name}" in target_cpu()[2].split(",")


def _parameters(kinds: Iterable[Any]) -> Iterator[Argument]:
    for kind in kinds:
        if isinstance(kind, types.BaseTuple):
            yield from _parameters(kind)
        elif isinstance(kind, types.Array):
            yield Argument(str(kind.dtype), kind.ndim, kind.mutable)
        elif kind != types.none:
            yield Argument(str(kind))


def _c_type(argument: Any) -> Any:
    if argument.type.is_pointer:
        return ctypes.c_void_p
    return ctypes.c_double if str(argument.type) == "double" else _C_TYPES.get(str(argument.type))


def _compile(function: Kernel, signature: tuple[Any, ...]) -> MachineCode:
    if numba.config.DISABLE_JIT:
        raise StreamqError(
            "NUMBA_DISABLE_JIT is set, and streamq's kernels must be compiled. Unset it."
        )
    (compiled,) = numba.njit([signature], **_OPTIONS)(function).overloads.values()
    symbol, parameters = compiled.fndesc.llvm_func_name, list(_parameters(signature))
    results = [result.dtype for result in _parameters([compiled.signature.return_type])]
    taken = map(_c_type, compiled.library.get_function(symbol).arguments)
    # Arguments in the wrong registers would not fail, but write wrong weights.
    if list(taken) != c_parameters(parameters) or len(set(results)) > 1:
        raise StreamqError(
            f"numba {numba.__version__} passes arguments in a way that streamq does not know. "
            "Upgrade streamq, or run: pip install 'numba<0.69'"
        )
    _, _, (object_file, _) = compiled.library.serialize_using_object_code()
    return MachineCode(object_file, symbol, parameters, results)


def specialized(*signature: Any) -> Callable[[Callable[..., Kernel]], Callable[..., MachineCode]]:
    """Decorate a factory whose arguments become the constants of the kernel that it returns.

    List it in `catalog`.
    """

    def decorate(factory: Callable[..., Kernel]) -> Callable[..., MachineCode]:
        return lambda *constants: _compile(factory(*constants), signature)

    return decorate
