"""Compiles one specialization of a kernel, and caches it on disk where that is possible."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import register_jitable

READ = types.Array(types.uint8, 1, "C", readonly=True)
WRITE = types.Array(types.uint8, 1, "C")

Kernel = Callable[..., Any]

# Kernels allocate nothing, so they need no reference counts. fastmath stays off: it makes bytes
# depend on the CPU.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_lock = threading.Lock()

inlined = register_jitable(forceinline=True, **_OPTIONS)


def target_cpu() -> tuple[str, str, str]:
    """The triple, CPU name and features that kernels are compiled for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


@functools.cache
def _build_id() -> str:
    digest = xxhash.xxh3_64(repr((target_cpu(), numba.config.BOUNDSCHECK)).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _QuickCache(FunctionCache):
    """Loads machine code without first importing all of numba's typing rules: 0.2 s of a run."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._load_overload(signature, context)


def _compile(function: Kernel, signature: tuple[Any, ...], cached: bool) -> Kernel:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    if cached:
        dispatcher._cache = _QuickCache(function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    kernel: Kernel = dispatcher
    return kernel


def specialized(*signature: Any) -> Callable[[Callable[..., Kernel]], Callable[..., Kernel]]:
    """Decorate a factory whose arguments become the constants of the kernel that it returns."""

    def decorate(factory: Callable[..., Kernel]) -> Callable[..., Kernel]:
        @functools.cache
        def build(*constants: int) -> Kernel:
            function = factory(*constants)
            # A cache file of its own for each build. numba would miss edits to helpers, and two
            # processes that add to one cache index can swap each other's machine code.
            function.__qualname__ = "_".join([factory.__name__, *map(str, constants), _build_id()])
            try:
                return _compile(function, signature, cached=True)
            except Exception:  # The cache is read-only, full or torn. A real fault recurs below.
                return _compile(function, signature, cached=False)

        def build_once(*constants: int) -> Kernel:
            with _lock:
                return build(*constants)

        return build_once

    return decorate
