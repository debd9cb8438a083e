"""Every kernel, by the factory that defines it. Call one with its constants to get the kernel."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamq.codecs.kernels.machine_code import MachineCode

Kernel = Callable[..., Any]

_lock = threading.Lock()


_compilers: list[Callable[..., "MachineCode"]] = []


def compile_elsewhere(ask: Callable[..., "MachineCode"]) -> None:
    """`ask` takes the arguments of `machine_code`. This process then never imports numba."""
    _compilers.append(ask)


def machine_code(module: str, factory: str, *constants: int) -> "MachineCode":
    with _lock:
        return _code(module, factory, *constants)


@functools.cache
def _code(module: str, factory: str, *constants: int) -> "MachineCode":
    from streamq.codecs.kernels import cache

    if _compilers:
        return _compilers[-1](module, factory, *constants)
    name = "-".join([module, factory, *(str(int(constant)) for constant in constants)])
    if (code := cache.find(name)) is None:
        code = getattr(importlib.import_module(f"{__package__}.{module}"), factory)(*constants)
        cache.keep(name, code)
    return code


@functools.cache
def _load(module: str, factory: str, *constants: int) -> Kernel:
    from streamq.codecs.kernels.machine_code import NativeKernel

    return NativeKernel(_code(module, factory, *constants))


def _entry(module: str, factory: str) -> Callable[..., Kernel]:
    def load_once(*constants: int) -> Kernel:
        with _lock:
            return _load(module, factory, *constants)

    return load_once


affine_encoder = _entry("affine", "rtn_encoder")
affine_decoder = _entry("affine", "decoder")
float_encoder = _entry("microscaled", "float_encoder")
float_decoder = _entry("microscaled", "float_decoder")
fp8_encoder = _entry("fp8_blocks", "block_encoder")
fp8_decoder = _entry("fp8_blocks", "block_decoder")
integer_search = _entry("search.integers", "integer_search")
first_integer_search = _entry("search.first_integers", "integer_search")
float_search = _entry("search.microscaled", "float_search")
ggml_encoder = _entry("ggml.encoder", "block_encoder")
ggml_decoder = _entry("ggml.decoder", "block_decoder")
codebook_encoder = _entry("ggml.codebook_kernels", "encoder")
codebook_decoder = _entry("ggml.codebook_kernels", "decoder")
caster = _entry("ggml.casts", "caster")
mxfp4_repacker = _entry("ggml.repack", "mxfp4_repacker")
multiplier = _entry("probes", "multiplier")
column_rounder = _entry("feedback", "column_rounder")
group_rounder = _entry("feedback", "group_rounder")
