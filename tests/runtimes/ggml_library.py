"""llama.cpp's own encoders and decoders, through ctypes."""

import ctypes
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest


@functools.cache
def library():
    """libggml-base, from beside `llama-quantize` or from ../lib. Skips the test without it."""
    if program := shutil.which("llama-quantize"):
        for folder in (Path(program).parent, Path(program).resolve().parent):
            for place in (folder, folder.parent / "lib", folder.parent / "lib64"):
                for suffix in ("so", "dylib"):
                    if (path := place / f"libggml-base.{suffix}").exists():
                        return ctypes.CDLL(str(path))
    return pytest.skip("needs llama-quantize on PATH, with its libggml-base")


def _pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def ggml_encode(codec, values, importance=None, out=None):
    """`ggml_quantize_chunk` of a matrix."""
    values = np.ascontiguousarray(values, np.float32)
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32)
    if out is None:
        out = np.empty(values.size // codec.block * codec.block_bytes, np.uint8)
    function = library().ggml_quantize_chunk
    function.restype = ctypes.c_size_t
    sizes = map(ctypes.c_int64, (0, *values.shape))
    written = function(codec.type_id, _pointer(values), _pointer(out), *sizes, _pointer(importance))
    assert written == out.size
    return out


def ggml_decode(codec, packed):
    casts = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}
    blocks = "dequantize_row_" + codec.type_name.lower().replace("_k", "_K")
    values = np.empty(packed.size // codec.block_bytes * codec.block, np.float32)
    function = library()[casts.get(codec.type_name, blocks)]
    function(_pointer(packed), _pointer(values), ctypes.c_int64(values.size))
    return values
