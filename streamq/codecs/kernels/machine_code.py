"""A compiled kernel as plain data, and calling it without numba, whose import takes 0.3 s."""

import ctypes
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import msgspec
import numpy as np

_SCALARS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "int64": ctypes.c_int64,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}
_RETURNED = (0, -2)  # numba's status for a value, and for None.


class Argument(NamedTuple):
    dtype: str
    dimensions: int = 0  # None make a scalar. Arrays are C-contiguous.
    written: bool = False


class MachineCode(msgspec.Struct):
    object_file: bytes
    symbol: str
    parameters: list[Argument]  # With tuples taken apart.
    results: list[str]  # All of one type.


def _c_types(parameter: Argument) -> list[Any]:
    """numba passes an array as two owners, its size, item size, data, shape and strides."""
    if not parameter.dimensions:
        return [_SCALARS[parameter.dtype]]
    pointer, size = ctypes.c_void_p, ctypes.c_ssize_t
    return [pointer, pointer, size, size, pointer, *[size] * (2 * parameter.dimensions)]


def c_parameters(parameters: list[Argument]) -> list[Any]:
    """First come the places for the result and for an exception."""
    return [ctypes.c_void_p, ctypes.c_void_p, *(c for each in parameters for c in _c_types(each))]


def _flattened(arguments: tuple[Any, ...], into: list[Any]) -> list[Any]:
    for argument in arguments:
        if isinstance(argument, tuple):
            _flattened(argument, into)
        else:
            into.append(argument)
    return into


class NativeKernel:
    """ctypes releases the GIL for the length of a call."""

    def __init__(self, code: MachineCode) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        self._engine.finalize_object()
        if not (address := self._engine.get_function_address(code.symbol)):
            raise LookupError(f"LLVM does not find the kernel {code.symbol}")
        self._call = ctypes.CFUNCTYPE(ctypes.c_int32, *c_parameters(code.parameters))(address)
        self._parameters = [(np.dtype(p.dtype), p.dimensions, p.written) for p in code.parameters]
        self._count = len(code.results)
        # A kernel with no result still writes a word.
        self._results = _SCALARS[next(iter(code.results), "int64")] * max(self._count, 1)

    def __call__(self, *arguments: Any) -> Any:
        results, exception = self._results(), ctypes.c_void_p()
        values = [results, ctypes.byref(exception)]
        for given, wanted in zip(_flattened(arguments, []), self._parameters, strict=True):
            dtype, dimensions, written = wanted
            if not dimensions:
                values.append(given)
                continue
            flags = given.flags
            fits = given.dtype == dtype and given.ndim == dimensions and flags.c_contiguous
            if not (fits and flags.aligned and (flags.writeable or not written)):
                raise TypeError(f"a kernel needs an array of {wanted}, not {given.dtype}: {flags}")
            values += (None, None, given.size, given.itemsize, given.ctypes.data)
            values += given.shape + given.strides
        if self._call(*values) not in _RETURNED:  # Only NUMBA_BOUNDSCHECK makes a kernel raise.
            raise IndexError("a kernel's index is out of bounds")
        return tuple(results) if self._count > 1 else results[0] if self._count else None
