import functools
import math
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import dask
import psutil
import pytest
from generate_checkpoint import generate
from support.cluster import Cluster
from support.commands import finish, run, start, wait_until
from support.files import contents, edit_tensors, looks_finished
from support.gguf_sources import gguf_ready, write_imatrix
from support.interrupting import interrupt, pieces_done
from support.servers import DroppingProxy, serving

import streamq
from streamq.containers.local_folder import LocalFolder
from streamq.sizes import MiB


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("cluster") / "model", experts=128)


@pytest.fixture(scope="module")
def local(source, tmp_path_factory):
    @functools.cache
    def run_locally(name, **options):
        twin = tmp_path_factory.mktemp("local") / name
        streamq.quantize(source, twin, **options)
        return contents(twin)

    return lambda output, **options: run_locally(output.name, **options)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    """Two workers with different instruction sets, that no test kills."""
    with Cluster(tmp_path_factory.mktemp("steady")) as cluster:
        cluster.add_worker()
        cluster.add_worker(env={"NUMBA_CPU_NAME": "generic"})
        yield cluster


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def watch_pieces(cluster, pause):
    """Has each worker count its pieces, and linger over them."""

    def install():
        from streamq.engine import makers

        original = getattr(makers, "original_make", makers.Encode.make)
        makers.original_make, makers.made = original, []

        def make(*given):
            makers.made.append(time.sleep(pause))
            return original(*given)

        makers.Encode.make = make

    def count():
        from streamq.engine import makers

        return len(makers.made)

    cluster.client.run(install)
    return lambda: list(cluster.client.run(count).values())


@pytest.mark.slow_except("out")
def test_workers_with_different_cpus_give_the_local_bytes(steady, source, local, any_output):
    counts = watch_pieces(steady, 0.002)
    method = "search" if any_output.suffix else "rtn"
    options = ["--shard-size", "1MB", "--method", method]
    run("quantize", source, any_output, "--scheduler-file", steady.file, *options)
    assert all(counts())
    assert contents(any_output) == local(any_output, shard_size="1MB", method=method)


def test_weights_do_not_pass_through_the_driver_or_the_scheduler(steady, tmp_path, monkeypatch):
    big = generate(tmp_path / "big", experts=32, hidden=1024, width=512)
    reads, read = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda self, s: reads.append(s.size) or read(self, s))
    with serving(proxy := DroppingProxy(int(steady.address.rpartition(":")[2]), math.inf)) as port:
        result = streamq.quantize(
            big, tmp_path / "out", method="rtn", scheduler=f"tcp://127.0.0.1:{port}"
        )
    assert result.output_bytes > 50 * MiB
    assert 0 < proxy.passed + sum(reads) < MiB


@pytest.mark.slow_except("out.zarr")
def test_a_job_moves_between_threads_and_a_cluster(steady, source, local, any_output):
    first = interrupt(source, any_output, share=0.2)
    second = interrupt(source, any_output, share=0.5, client=steady.client)
    third = interrupt(source, any_output, share=0.8)
    assert first < second < third
    options = {"client": steady.client} if any_output.suffix else {}
    assert streamq.quantize(source, any_output, **options).pieces_resumed == third
    assert contents(any_output) == local(any_output)


@pytest.mark.slow_except("out-same")
@pytest.mark.parametrize("again", [{}, {"bits": 3, "restart": True}], ids=["same", "another"])
def test_a_killed_driver_is_restarted_at_once(again, steady, source, local, any_output):
    watch_pieces(steady, 0.01)
    driver = start("quantize", source, any_output, "--scheduler", steady.address)
    wait_until(lambda: pieces_done(any_output))
    slow = watch_pieces(steady, 0.5)  # So that the kill finds tasks under way.
    wait_until(lambda: sum(slow()))
    driver.kill()
    finish(driver, -signal.SIGKILL)
    counts = watch_pieces(steady, 0.01)
    wait_until(lambda: sum(counts()), seconds=5)  # Its tasks have outlived it.
    # On threads the new job overtakes them; on the cluster it would queue behind.
    options = {"client": steady.client} if not again else {}
    streamq.quantize(source, any_output, **again, **options)
    wait_until(
        lambda: not any(steady.client.run(lambda dask_worker: dask_worker.active_keys).values())
    )
    assert contents(any_output) == local(any_output, **again)


@pytest.mark.slow
def test_another_recipe_follows_a_killed_driver_on_the_cluster(steady, source, local, any_output):
    watch_pieces(steady, 0.005)
    driver = start("quantize", source, any_output, "--scheduler", steady.address)
    wait_until(lambda: pieces_done(any_output))
    driver.kill()
    finish(driver, -signal.SIGKILL)
    streamq.quantize(source, any_output, bits=16, restart=True, client=steady.client)
    assert contents(any_output) == local(any_output, bits=16)


@pytest.mark.slow_except("out")
def test_a_worker_dies_and_another_joins_late(cluster, source, local, any_output):
    driver = start("quantize", source, any_output, "--scheduler", cluster.address)
    assert "waiting for workers" in driver.stderr.readline()
    driver.send_signal(signal.SIGSTOP)
    doomed = cluster.add_worker()
    watch_pieces(cluster, 0.01)
    driver.send_signal(signal.SIGCONT)
    wait_until(lambda: pieces_done(any_output))
    doomed.kill()
    wait_until(lambda: not cluster.client.nthreads())
    assert driver.poll() is None
    cluster.add_worker(threads=2)
    finish(driver)
    assert contents(any_output) == local(any_output)


def test_a_lost_scheduler_stops_the_job_in_a_state_that_resumes(cluster, source, local, tmp_path):
    output = tmp_path / "out"
    cluster.add_worker()
    watch_pieces(cluster, 0.01)
    impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}
    driver = start("quantize", source, output, "--scheduler", cluster.address, env=impatient)
    wait_until(lambda: pieces_done(output))
    cluster.scheduler.kill()
    assert "cluster failed" in finish(driver, expect=1).stderr
    assert streamq.quantize(source, output).pieces_resumed
    assert contents(output) == local(output)


def test_bad_input_on_a_worker_reads_as_it_does_locally(steady, model, tmp_path):
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"].__setitem__((3, 4), float("nan")))
    ending = run("quantize", model, tmp_path / "out", "--scheduler", steady.address, expect=2)
    assert "lm_head.weight holds nan at [3, 4]" in ending.stderr
    assert not looks_finished(tmp_path / "out")


def test_a_worker_with_other_code_is_refused_before_anything_is_lost(cluster, source, tmp_path):
    package = shutil.copytree(Path(streamq.__file__).parent, tmp_path / "other/streamq")
    with (package / "codecs/affine.py").open("a") as file:
        file.write("# edited\n")
    cluster.add_worker(env={"PYTHONPATH": str(package.parent)})
    streamq.quantize(source, tmp_path / "out")
    before = contents(tmp_path / "out")
    with pytest.raises(streamq.InputError, match=r"worker tcp://127.0.0.1:\d+: it has streamq"):
        streamq.quantize(source, tmp_path / "out", restart=True, client=cluster.client)
    assert contents(tmp_path / "out") == before


@pytest.mark.slow_except("model-differs")
@pytest.mark.parametrize(("redirected", "cause"), [("model", "differs"), ("out", "does not see")])
def test_a_worker_that_sees_other_files_is_refused(redirected, cause, cluster, model, tmp_path):
    other = generate(tmp_path / "other", experts=12, shard_size=500_000, seed=1)
    for file in model.iterdir():
        shutil.copystat(file, other / file.name)

    def mount_elsewhere(path=str(tmp_path / redirected), instead=str(other)):
        original = os.open
        os.open = lambda name, *rest, **more: original(
            str(name).replace(path, instead), *rest, **more
        )

    cluster.add_worker()
    cluster.client.run(mount_elsewhere)
    with pytest.raises(streamq.InputError, match=cause):
        streamq.quantize(model, tmp_path / "out", client=cluster.client)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_memory_caps_each_worker_whatever_its_threads(cluster, tmp_path):
    big = generate(tmp_path / "big", layers=3, experts=16, hidden=2048, width=2048)
    worker = cluster.add_worker(threads=32, env={"NUMBA_CACHE_DIR": str(tmp_path / "cold")})
    driver = start(
        "quantize", big, tmp_path / "out", "--scheduler", cluster.address, "--memory", "360MiB"
    )
    peak = 0
    while driver.poll() is None:
        peak = max(peak, psutil.Process(worker.pid).memory_info().rss)
        time.sleep(0.002)
    finish(driver)
    assert 100 * MiB < peak <= 360 * MiB
    shutil.rmtree(big)


@pytest.mark.slow
def test_tls_settings_pass_through(source, local, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"distributed.comm.tls.ca-file": certificate}
    for role in ("scheduler", "worker", "client"):
        settings |= {
            f"distributed.comm.tls.{role}.{k}": v for k, v in (("key", key), ("cert", certificate))
        }
    env = {"DASK_" + k.upper().replace(".", "__").replace("-", "_"): v for k, v in settings.items()}
    with dask.config.set(settings), Cluster(tmp_path, env, "tls") as cluster:
        cluster.add_worker()
        command = ["quantize", source, tmp_path / "out", "--scheduler", cluster.address]
        assert "TLS" in run(*command, expect=1).stderr
        run(*command, env=env)
    assert contents(tmp_path / "out") == local(tmp_path / "out")


@pytest.mark.slow
def test_a_gguf_file_with_an_imatrix(steady, tmp_path):
    source, imatrix = gguf_ready(tmp_path / "model"), tmp_path / "imatrix.gguf"
    streamq.quantize(source, tmp_path / "plain.gguf", recipe="BF16")
    write_imatrix(imatrix, tmp_path / "plain.gguf")
    for name, client in (("here", None), ("there", steady.client)):
        streamq.quantize(source, tmp_path / name / "m.gguf", imatrix=imatrix, client=client)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
