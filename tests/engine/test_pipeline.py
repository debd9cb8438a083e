"""Estimating and encoding go together, a layer at a time."""

import os
import shutil
import signal
import threading

import pytest
from support.cluster import Cluster
from support.files import contents, manifest_of
from support.releases import change_weight, copy_of, to_release
from support.servers import WebServer, serving

import streamq
from streamq.containers.local_folder import LocalFolder
from streamq.containers.remote_folder import RemoteFolder
from streamq.engine import pipeline, tasks
from streamq.engine.stage import Stage
from streamq.engine.stores import runtime_files
from streamq.importance.estimate import Estimate

LAYERS = 6


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return to_release(tmp_path_factory.mktemp("clean"), layers=LAYERS, experts=8)


@pytest.fixture(scope="module")
def expected(clean, tmp_path_factory):
    """With the whole estimate made first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Estimate, "begin", Stage.begin)
        streamq.quantize(clean, output := tmp_path_factory.mktemp("expected") / "out")
    return contents(output)


@pytest.fixture
def url(clean):
    with serving(WebServer(clean.parent)) as port:
        yield f"http://127.0.0.1:{port}/{clean.name}"


@pytest.fixture
def fetched(clean, monkeypatch):
    """Gives the bytes that have been fetched, as a share of the weights'."""
    sizes, read = [], RemoteFolder.read
    monkeypatch.setattr(RemoteFolder, "read", lambda f, s: sizes.append(s.size) or read(f, s))
    return lambda: sum(sizes) / sum(file.stat().st_size for file in clean.glob("*.safetensors"))


def stop_at(share):
    def stop(stage, done, total):
        if stage == "writing" and done > share * total:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize("workers", [1, 5])
def test_a_url_is_fetched_once(workers, url, fetched, expected, tmp_path):
    streamq.quantize(url, tmp_path / "out", workers=workers)
    assert contents(tmp_path / "out") == expected and 1 <= fetched() < 1.05


def test_only_a_few_layers_are_kept_at_once(url, monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline, "_LEAST_AT_ONCE", 0)
    kept, output = [], tmp_path / "out"
    streamq.quantize(url, output, progress=lambda *_: kept.append([*output.glob(".*/*/fetched-*")]))
    assert 0 < max(map(len, kept)) <= 3 and not kept[-1]


def test_with_no_room_for_a_layer_it_is_fetched_twice(
    url, fetched, expected, monkeypatch, told, tmp_path
):
    needed = streamq.plan(url).disk_bytes
    monkeypatch.setattr(LocalFolder, "free_bytes", lambda _: needed + 10**5)
    streamq.quantize(url, tmp_path / "out")
    assert contents(tmp_path / "out") == expected
    assert fetched() > 1.5 and "fetched twice" in "".join(told)


def test_a_resumed_job_fetches_only_the_rest(url, fetched, expected, monkeypatch, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(url, tmp_path / "out", workers=1, progress=stop_at(0.6))
    first = fetched()
    streamq.quantize(url, tmp_path / "out")
    assert contents(tmp_path / "out") == expected and fetched() - first < 0.45


@pytest.mark.parametrize("is_used", [True, False])
def test_only_a_change_to_what_the_estimate_has_read_is_refused(
    is_used, clean, monkeypatch, tmp_path
):
    monkeypatch.setattr(pipeline, "_LEAST_AT_ONCE", 0)
    monkeypatch.setattr(pipeline, "_LAYERS_AT_ONCE", 1)
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    source, output = copy_of(clean, tmp_path), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(source, output, workers=1, progress=stop_at(0.3))
    # No piece of the embedding is made yet, but all that were made follow from it.
    name = "model.embed_tokens" if is_used else f"model.layers.{LAYERS - 1}.self_attn.v_proj"
    change_weight(source, f"{name}.weight")
    if is_used:
        with pytest.raises(streamq.InputError, match="estimated from other weights"):
            streamq.quantize(source, output)
        return
    assert streamq.quantize(source, output).pieces_resumed
    streamq.quantize(source, tmp_path / "fresh")
    assert contents(output) == contents(tmp_path / "fresh")


def test_a_release_takes_up_a_job_that_was_begun_alone(clean, expected, tmp_path):
    out = tmp_path / "out"
    streamq.release(clean, out, make="mlx-4", no_eval=True)
    shutil.rmtree(own := out / "Tiny-MoE-MLX-4bit")
    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(clean, own, workers=1, progress=stop_at(0.3))
    assert streamq.release(clean, out, make="mlx-4", no_eval=True).outputs[0].pieces_resumed
    assert expected.items() <= contents(own).items()


def test_a_clusters_workers_estimate_measure_and_assemble_as_they_go(
    clean, expected, monkeypatch, tmp_path
):
    monkeypatch.setattr(runtime_files, "WORTH_COPYING", 1)
    budget = {"bpw": 4.3, "group_size": 64}
    streamq.quantize(clean, tmp_path / "local", **budget)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    on_driver, totals, read = [], {}, LocalFolder.read

    def counted(folder, span):
        on_driver.append(span.size * (folder.root == clean))
        return read(folder, span)

    with Cluster(tmp_path) as cluster:
        cluster.add_worker(threads=2)
        monkeypatch.setattr(LocalFolder, "read", counted)
        note = {"client": cluster.client, "progress": lambda s, _, n: totals.update({s: n})}
        result = streamq.quantize(clean, tmp_path / "out", **note)
        assert totals.get("assembling", 0) < result.output_bytes * 0.9
        streamq.quantize(clean, tmp_path / "mix", client=cluster.client, **budget)
    assert contents(tmp_path / "out") == expected
    assert manifest_of(tmp_path / "mix") == manifest_of(tmp_path / "local")
    # It multiplies by the small matrices itself, and each job has one estimate.
    assert sum(on_driver) < 0.5 * sum(f.stat().st_size for f in clean.glob("*.safetensors"))


def test_pieces_whose_importance_is_unknown_never_come_back(clean, monkeypatch, tmp_path):
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    source, output = copy_of(clean, tmp_path), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(source, output, workers=1, progress=stop_at(0.7))
    next(output.glob(".*/*/estimate-used")).unlink()
    change_weight(source, "model.embed_tokens.weight")
    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(source, output, workers=1, progress=stop_at(0.1))
    streamq.quantize(source, output)
    streamq.quantize(source, tmp_path / "fresh")
    assert contents(output) == contents(tmp_path / "fresh")


def test_ctrl_c_ends_a_job_whose_workers_are_gone(clean, tmp_path):
    with Cluster(tmp_path) as cluster:
        worker = cluster.add_worker()

        def progress(stage, *_):
            if stage == "writing" and worker.poll() is None:
                worker.kill()
                worker.wait()
                threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()

        with pytest.raises(KeyboardInterrupt):
            streamq.quantize(clean, tmp_path / "out", client=cluster.client, progress=progress)
    assert streamq.status(tmp_path / "out").state == "interrupted"
