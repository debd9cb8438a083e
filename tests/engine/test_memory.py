"""The projection against real peaks, with an empty kernel cache."""

import re
import shutil

import pytest
from generate_checkpoint import generate
from peak_memory import measure
from support.commands import COMMAND
from support.memory import smallest_cap

import streamq
from streamq.engine.runners.machine import default_memory_cap
from streamq.sizes import MiB

SHAPES = {
    "a tensor larger than the cap": {
        "family": "llama",
        "hidden": 2048,
        "vocabulary": 100_000,
        "dtype": "F32",
        "tie_word_embeddings": True,
    },
    "50,000 tensors": {"layers": 64, "experts": 256, "hidden": 64},
    "20,000 tensors": {"layers": 26, "experts": 256, "hidden": 64},
}


def test_the_smallest_cap_that_is_named_is_the_smallest(shared_model):
    cap = smallest_cap(shared_model)
    assert streamq.plan(shared_model, memory=f"{cap}MiB", workers=8).workers == 1
    with pytest.raises(streamq.InputError):
        streamq.plan(shared_model, memory=f"{cap - 1}MiB")


@pytest.mark.slow_except("*'search'*")
@pytest.mark.parametrize(
    ("shape", "options", "spare"),
    [
        ("a tensor larger than the cap", {"bits": 8, "method": "search"}, 0),
        ("a tensor larger than the cap", {"bits": 16}, 0),
        ("a tensor larger than the cap", {"bits": 8, "method": "rtn"}, 400),
        ("50,000 tensors", {}, 0),
        ("20,000 tensors", {"to": "safetensors"}, 0),
    ],
    ids=str,
)
def test_the_peak_stays_under_the_cap(shape, options, spare, tmp_path):
    source = generate(tmp_path / "model", headers_only=True, **SHAPES[shape])
    cap = smallest_cap(source, **options) + spare
    limits = ["--memory", f"{cap}MiB", "--workers", "16"]
    settings = [word for name, value in options.items() for word in (f"--{name}", value)]
    print()
    for arguments in (
        ["quantize", source, tmp_path / "out", *settings],
        ["verify", tmp_path / "out", "--source", source],
    ):
        cold = {"NUMBA_CACHE_DIR": str(tmp_path / arguments[0])}
        peak = measure([*COMMAND, *arguments, *limits], cold).peak_bytes
        print(f"{arguments[0]}: {peak / MiB:.0f} of {cap} MiB")
        assert peak <= cap * MiB
    shutil.rmtree(tmp_path)


def test_importing_zarr_stays_under_the_cap(tmp_path):
    """With nothing to compile, the projection has the least to spare."""
    source = generate(tmp_path / "model", headers_only=True, family="llama", vocabulary=100_000)
    cap, store = smallest_cap(source, bits=16), tmp_path / "out.zarr"
    job = [*COMMAND, "quantize", source, store, "--bits", 16, "--memory", f"{cap}MiB"]
    assert measure(job, {}).peak_bytes <= cap * MiB
    with pytest.raises(streamq.InputError, match="smallest cap") as refusal:
        streamq.verify(store, memory="1MiB")
    cap = int(re.search(r"--memory (\d+)MiB", str(refusal.value))[1])
    assert measure([*COMMAND, "verify", store, "--memory", f"{cap}MiB"], {}).peak_bytes <= cap * MiB


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/batch/job", "batch/memory.max"),
        ("4:cpu,memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_default_heeds_a_cgroup(membership, file, tmp_path):
    for name, text in {
        "proc/self/cgroup": f"1:pids:/\n{membership}\n",
        "sys/fs/cgroup/batch/job/memory.max": "max\n",
        f"sys/fs/cgroup/{file}": f"{400 * MiB}\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_memory_cap(tmp_path) == 300 * MiB
