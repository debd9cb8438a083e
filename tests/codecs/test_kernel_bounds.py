"""Kernels run on arrays that touch forbidden pages, where one byte too many ends the process."""

import ctypes
import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.numbers import codec_for, encode, noise
from support.searches import heavy_tailed
from test_codec_numbers import CASES, importances

from streamq.codecs import CODECS
from streamq.codecs.ggml import repack_mxfp4
from streamq.codecs.kernels.machine_code import NativeKernel
from streamq.codecs.unpacking import unpack_fp8, unpack_with
from streamq.containers.dtypes import QUANTIZABLE
from streamq.families.arithmetic.numerics import times_stored

MARGIN = 16 * mmap.PAGESIZE
# Rows, and groups in a row: one of each, and either side of tiles of 16, 32 and 64.
SHAPES = [(1, 1), (1, 3), (15, 1), (16, 1), (17, 1), (11, 3), (9, 7), (64, 1), (13, 5), (129, 1)]

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(array, at_end):
    """A copy whose last byte, or else whose first, lies next to a forbidden page."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * MARGIN), np.uint8)
    for start in (0, MARGIN + room):
        assert _protect(memory.ctypes.data + start, MARGIN, 0) == 0
    start = MARGIN + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture(params=[True, False], ids=["after", "before"])
def guards(request, monkeypatch):
    """Around every array that any kernel gets, the codecs' own tables and padded tails too."""
    call, calls = NativeKernel.__call__, []

    def guarded_call(kernel, *arguments):
        pairs = []

        def guard(argument):
            if isinstance(argument, tuple):
                return tuple(map(guard, argument))
            if isinstance(argument, np.ndarray):
                pairs.append((argument, argument := guarded(argument, request.param)))
            return argument

        calls.append(call(kernel, *guard(arguments)))
        for given, copy in pairs:
            if given.tobytes() != copy.tobytes():
                given[...] = copy
        return calls[-1]

    monkeypatch.setattr(NativeKernel, "__call__", guarded_call)
    yield
    assert calls


@pytest.mark.usefixtures("guards")
def test_every_codec_stays_within_its_arrays():
    for name, dtype in CASES:
        if getattr(CODECS[name], "activation_bits", None):  # The same kernels as without.
            continue
        print(name, dtype, file=sys.stderr)
        for rows, groups in SHAPES:
            columns = groups * CODECS[name].block if CODECS[name].block > 1 else 5 * groups + 2
            values = noise((rows, columns), dtype, 1)
            codec, exact = codec_for(name, values, dtype), values.astype(np.float32).ravel()
            for importance in [None, heavy_tailed(columns)][: len(importances(name, dtype))]:
                decoded = codec.decode(encode(codec, values, dtype, importance)[0], dtype)
                assert np.linalg.norm(decoded - exact) < np.linalg.norm(exact)


@pytest.mark.usefixtures("guards")
def test_sources_and_the_estimate_stay_within_their_arrays():
    for rows, groups in SHAPES:
        values = noise((rows, 32 * groups), "BF16", 1)
        for name in ("affine-4-g32", "nvfp4", "mxfp8", "mxfp4"):
            parts, _ = encode(CODECS[name], values, "BF16")
            assert unpack_with(CODECS[name], parts, "BF16").size == values.nbytes
        repack_mxfp4(*parts, np.empty(17 * parts[1].size, np.uint8))

        columns = 33 * groups
        scales = np.ones((-(-(rows + 2) // 8), -(-columns // 40)), np.float32)
        ones = np.full(rows * columns, 0x38, np.uint8)
        assert (unpack_fp8(ones, scales, rows, columns, 8, 40, 2).view("u2") == 0x3F80).all()

        for dtype in QUANTIZABLE:
            matrix, vectors = noise((rows, columns), dtype), noise((groups, columns), "F32")
            found = times_stored(vectors, matrix.ravel().view(np.uint8), dtype, rows)
            np.testing.assert_allclose(found, vectors @ matrix.astype(np.float32).T, atol=1e-6)


def overrun():
    from streamq.codecs.kernels import catalog

    codes, scales, out = (guarded(np.zeros(size, np.uint8), True) for size in (16, 1, 16))
    print("calling", flush=True)
    catalog.mxfp4_repacker()(codes, scales, out)  # It writes 17 bytes.


def test_the_guards_catch_one_byte_too_many():
    code = "import resource, test_kernel_bounds as t\n"
    code += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); t.overrun()"
    ended = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert ended.stdout == "calling\n"
    assert ended.returncode < 0 or "out of bounds" in ended.stderr  # The second: NUMBA_BOUNDSCHECK.
