"""On a large machine, processes do the work of the threads."""

import errno
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import psutil
import pytest
from support.commands import finish, run, start, wait_until
from support.files import contents, edit_tensors
from support.interrupting import pieces_done
from support.releases import copy_of, to_release

import streamq
from streamq.codecs.kernels import catalog
from streamq.engine import makers
from streamq.engine.runners import resources
from streamq.engine.runners.resources import Resources
from streamq.planning.memory import PROCESS, MemoryNeeds
from streamq.sizes import GiB, MiB

FORCED = {"STREAMQ_PROCESSES": "1"}
NEEDS = MemoryNeeds(250 * MiB, 50 * MiB, 40 * MiB, remote=False, is_large=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return to_release(tmp_path_factory.mktemp("source"), layers=8, experts=8)


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("STREAMQ_PROCESSES", "1")


@pytest.mark.parametrize("cores", [1, 2, 3, 16, 64])
@pytest.mark.parametrize("cap", [350 * MiB, 512 * MiB, GiB, 4 * GiB, 64 * GiB])
def test_processes_are_paid_for_within_the_cap(cores, cap, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    _, workers, peak, processes = Resources(cap).allot(NEEDS)
    assert NEEDS.peak(workers) + processes * PROCESS == peak <= cap
    assert processes != 1 and processes <= workers <= cores
    assert not processes or workers <= 2 * processes + 1
    if cores < 3 or cap == 64 * GiB:
        assert (workers, processes) == (min(cores, workers), cores * (cores > 2))


def test_a_small_job_starts_none(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 64)
    assert not Resources(64 * GiB).allot(MemoryNeeds(MiB, MiB, MiB, remote=False)).processes


@pytest.mark.slow_except("options0", "options3")
@pytest.mark.parametrize(
    "options", [{}, {"recipe": "Q4_K_M"}, {"recipe": "NVFP4A16"}, {"bpw": 4.3, "group_size": 64}]
)
def test_they_give_the_bytes_of_threads(options, source, tmp_path, request, monkeypatch):
    streamq.quantize(source, tmp_path / "threads", **options)
    request.getfixturevalue("forced")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(makers.Encode, "make", lambda *_: pytest.fail("the driver encoded"))
    before = psutil.Process().children()
    streamq.quantize(source, tmp_path / "out", workers=3, **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "threads")
    assert streamq.verify(tmp_path / "out", source=source, workers=3).ok
    assert psutil.Process().children() == before


def test_a_release_has_them_too(source, tmp_path, request):
    options = {"make": "Q8_0,mlx-4", "no_eval": True, "workers": 2}
    streamq.release(source, tmp_path / "threads", **options)
    request.getfixturevalue("forced")
    streamq.release(source, tmp_path / "out", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "threads")


def test_their_errors_are_the_usual_ones(forced, source, tmp_path):
    edit_tensors(
        damaged := copy_of(source, tmp_path), lambda t: t["lm_head.weight"].fill(float("nan"))
    )
    with pytest.raises(streamq.InputError, match=r"lm_head\.weight holds nan"):
        streamq.quantize(damaged, tmp_path / "out", workers=2)


def test_they_run_neither_the_users_script_nor_the_current_folders_code(source, tmp_path):
    (here := tmp_path / "here").mkdir()
    (here / "numpy.py").write_text("raise SystemExit('a checkpoint has run')")
    script = tmp_path / "unguarded.py"
    script.write_text(
        f"import streamq; print('once'); streamq.quantize({str(source)!r}, 'out', workers=2)"
    )
    command = [sys.executable, script]
    ending = subprocess.run(
        command, cwd=here, env=os.environ | FORCED, capture_output=True, text=True
    )
    assert (ending.returncode, ending.stdout, ending.stderr) == (0, "once\n", "")


@pytest.mark.slow_except("driver")
@pytest.mark.parametrize("victim", ["driver", "worker"])
def test_a_kill_leaves_no_process_and_loses_no_work(victim, source, tmp_path):
    command = ["quantize", source, output := tmp_path / "out", "--recipe", "IQ3_S", "--workers", 2]
    job = start(*command, env=FORCED)
    wait_until(lambda: pieces_done(output), 120)
    children = psutil.Process(job.pid).children()
    (job if victim == "driver" else children[0]).kill()
    ending = finish(job, expect=-9 if victim == "driver" else 1)
    assert victim == "driver" or "A worker process has died" in ending.stderr
    wait_until(lambda: all(not c.is_running() or c.status() == "zombie" for c in children))
    run(*command, env=FORCED)
    streamq.quantize(source, tmp_path / "threads", recipe="IQ3_S")
    assert contents(output) == contents(tmp_path / "threads")


def test_threads_do_the_work_if_processes_cannot_start(forced, source, monkeypatch, told, tmp_path):
    start_one, calls = subprocess.Popen, []

    def only_one(*arguments, **options):
        if calls:
            raise OSError(errno.EMFILE, "Too many open files")
        calls.append(start_one(*arguments, **options))
        return calls[0]

    monkeypatch.setattr(subprocess, "Popen", only_one)
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert streamq.verify(
        streamq.quantize(source, tmp_path / "out", workers=3).output, workers=1
    ).ok
    assert "threads do the work" in "".join(told) and calls[0].poll() is not None


def test_a_kernel_that_does_not_compile_stops_the_job(forced, source, monkeypatch, tmp_path):
    monkeypatch.setattr(catalog, "machine_code", mock.Mock(side_effect=streamq.StreamqError("no")))
    with pytest.raises(streamq.StreamqError, match="no"):
        streamq.quantize(source, tmp_path / "out", method="rtn", workers=4)


def test_a_remote_job_gets_them_only_if_it_keeps_layers_on_disk(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 24)
    remote, given = replace(NEEDS, remote=True), Resources(64 * GiB)
    assert given.allot(remote)[1::2] == (96, 0)
    assert given.allot(replace(remote, has_estimate=True))[1::2] == (28, 24)
