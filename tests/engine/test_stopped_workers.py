"""A stopped process keeps its connections and its locks, so only its silence shows it."""

import contextlib
import os
import signal
import threading
from concurrent.futures import Future

import psutil
import pytest
from support.cluster import Cluster
from support.commands import wait_until
from support.files import contents

import streamq
from streamq import notices
from streamq.engine import tasks
from streamq.engine.runners import cluster_watch


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_watch, "SILENT_SECONDS", 4.0)
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def told():
    with notices.heard_by((heard := []).append):
        yield heard


def prepare(cluster, step, marker):
    """The first worker to reach `step` stops there, and leaves its process id in `marker`."""

    def install():
        from streamq.engine import assembly, sinks

        owner, name = {
            "staging": (sinks.Staged, "write"),
            "assembling": (assembly.FinishFile, "_copy"),
            "chunks": (sinks.Chunks, "write"),
        }[step]
        original, assembly.LOCK_SECONDS = getattr(owner, name), 0.2

        def stop_once(*given):
            with contextlib.suppress(FileExistsError):
                marker.symlink_to(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            return original(*given)

        setattr(owner, name, stop_once)

    cluster.client.run(install)


def in_background(*arguments, **options):
    """On a daemon thread, so that a job that hangs fails its test."""
    result = Future()

    def work():
        try:
            result.set_result(streamq.quantize(*arguments, **options))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


@pytest.mark.slow_except("assembling")
@pytest.mark.parametrize("step", ["staging", "assembling", "chunks"])
def test_a_stopped_worker_is_named_replaced_and_harmless(
    step, cluster, told, shared_model, tmp_path
):
    name = "out.zarr" if step == "chunks" else "out"
    streamq.quantize(shared_model, local := tmp_path / "local" / name)
    workers = {f"worker-{number}": cluster.add_worker() for number in (1, 2)}
    prepare(cluster, step, marker := tmp_path / "stopped")
    result = in_background(shared_model, tmp_path / name, client=cluster.client).result(120)

    ((named, stopped),) = [
        (n, w) for n, w in workers.items() if str(w.pid) == str(marker.readlink())
    ]
    assert told == [warning for warning in result.warnings if "went to other workers" in warning]
    assert [text.partition(" at tcp://")[0] for text in told] == [f"Worker {named}"]
    assert psutil.Process(stopped.pid).status() == psutil.STATUS_STOPPED
    assert contents(tmp_path / name) == contents(local)

    streamq.quantize(shared_model, local, bits=16, restart=True)
    streamq.quantize(shared_model, tmp_path / name, bits=16, restart=True)
    stopped.send_signal(signal.SIGCONT)
    stopped.wait(120)
    assert contents(tmp_path / name) == contents(local)


@pytest.mark.slow
def test_a_worker_that_stopped_before_the_job_does_not_hold_it_up(
    cluster, told, shared_model, reference, tmp_path
):
    cluster.add_worker()
    cluster.add_worker().send_signal(signal.SIGSTOP)
    in_background(shared_model, tmp_path / "out", client=cluster.client).result(120)
    assert told[0].startswith("Worker worker-2 at")
    assert contents(tmp_path / "out") == contents(reference)


@pytest.mark.slow
def test_the_only_worker_and_the_scheduler_are_named_and_waited_for(
    cluster, told, shared_model, reference, tmp_path
):
    worker = cluster.add_worker()
    prepare(cluster, "staging", tmp_path / "stopped")
    job = in_background(shared_model, tmp_path / "out", client=cluster.client)
    wait_until(lambda: told)
    cluster.scheduler.send_signal(signal.SIGSTOP)
    wait_until(lambda: told[1:])
    assert told[0].startswith("Worker worker-1 at")
    assert told[0].endswith("The job waits for it, or for a new worker.")
    assert told[1].startswith("The Dask scheduler has not answered")
    for process in (cluster.scheduler, worker):
        process.send_signal(signal.SIGCONT)
    job.result(120)
    assert contents(tmp_path / "out") == contents(reference)
