"""Kernels as machine code: kept on disk, loaded without numba, and called with care."""

import os
import subprocess
import sys

import numpy as np
import pytest

from streamq.codecs.kernels import cache, catalog, compiler
from streamq.codecs.kernels.constants import BF16, F32
from streamq.codecs.kernels.machine_code import MachineCode
from streamq.errors import StreamqError

CODE = MachineCode(b"not really an object file", "kernel", [], [])

MULTIPLY = """
import sys, numpy as np
from streamq.families.arithmetic.numerics import times
print(times(np.ones((1, 16), "f4"), np.full((1, 16), 2, "f4")).item(), "numba" in sys.modules)
"""


def test_a_second_process_runs_a_kernel_without_numba(tmp_path):
    """A CPU with no FMA calls the C library, which must be found without numba too."""
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-c", MULTIPLY]
    printed = [subprocess.check_output(command, env=env, text=True) for _ in range(2)]
    assert printed == ["32.0 True\n", "32.0 False\n"]


def test_a_damaged_or_renamed_file_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    cache.keep("one", CODE)
    assert cache.find("one") == CODE
    (path,) = (tmp_path / "streamq").iterdir()
    whole = path.read_bytes()
    path.with_name(path.name.replace("one", "two")).write_bytes(whole)
    assert cache.find("two") is None
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.find("one") is None


def test_the_users_cache_serves_where_the_package_cannot_be_written(tmp_path, monkeypatch):
    cache._build_id()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_HERE", type(tmp_path)(os.devnull))
    cache.keep("one", CODE)
    assert cache.find("one") == CODE
    assert len(list(tmp_path.glob("streamq/*"))) == 1


def test_each_cpu_has_files_of_its_own(monkeypatch):
    usual = cache._build_id.__wrapped__()
    monkeypatch.setattr(cache.llvm, "get_host_cpu_name", lambda: "another")
    assert cache._build_id.__wrapped__() != usual


@pytest.mark.parametrize(
    "out",
    [
        np.zeros(16, "f4"),
        np.zeros(128, "u1")[::2],
        np.zeros((8, 8), "u1"),
        np.frombuffer(bytes(64), "u1"),
    ],
    ids=["dtype", "strided", "dimensions", "read-only"],
)
def test_a_kernel_refuses_an_array_that_it_would_misread(out):
    with pytest.raises(TypeError, match="a kernel needs"):
        catalog.caster(BF16, F32)(np.ones(32, "u1"), out)


def test_another_calling_convention_is_refused(monkeypatch):
    monkeypatch.setattr(compiler, "c_parameters", lambda parameters: [])
    with pytest.raises(StreamqError, match="passes arguments"):
        compiler.specialized(compiler.READ)(lambda: lambda data: data.size)()
