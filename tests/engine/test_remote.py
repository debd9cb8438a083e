import contextlib
import os
import signal
import uuid

import pytest
import s3fs
import zarr
from generate_checkpoint import generate
from support.cluster import Cluster
from support.commands import finish, run, run_json, start, wait_until
from support.files import contents, raw_tensors
from support.interrupting import interrupt, pieces_done
from support.servers import DroppingProxy, WebServer, s3_environment, seaweedfs, serving

import streamq
from streamq.containers import remote_folder


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote_folder, "RETRY_PAUSES", (0.01,) * 7)


def test_a_web_source_survives_errors_and_drops(quick_retries, shared_model, reference, tmp_path):
    server = WebServer(shared_model)
    server.failures = {"tokenizer.json": 4, "config.json": 2}
    with serving(server) as port, serving(proxy := DroppingProxy(port, 900_000)) as front:
        streamq.quantize(f"http://127.0.0.1:{front}/", tmp_path / "out")
    assert proxy.drops
    assert contents(tmp_path / "out") == contents(reference)


def test_a_server_that_stays_down_is_an_error_and_not_an_absent_file(quick_retries, shared_model):
    server = WebServer(shared_model)
    server.failures = {"tokenizer.json": 1000}
    with serving(server) as port, pytest.raises(streamq.StreamqError) as caught:
        streamq.plan(f"http://me:secret@127.0.0.1:{port}?signature=secret")
    assert "tokenizer.json: 8 attempts failed" in str(caught.value)
    assert "secret" not in str(caught.value)


def test_a_server_that_ignores_ranges_is_refused(shared_model):
    with serving(WebServer(shared_model, ranges=False)) as port:
        file = next(shared_model.glob("*.safetensors")).name
        with pytest.raises(streamq.InputError, match="does not serve byte ranges"):
            streamq.plan(f"http://127.0.0.1:{port}/{file}", to="safetensors")


@pytest.mark.parametrize("output", ["s3://bucket/out", "https://127.0.0.1/out.zarr"])
def test_an_output_url_must_be_a_writable_store(output, shared_model):
    with pytest.raises(streamq.InputError, match=r"zarr store|only be read"):
        streamq.quantize(shared_model, output)


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    with (
        seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in s3_environment(port).items():
            patch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("bucket")
        wait_until(takes_objects, 60)
        yield port


def takes_objects():
    """The gateway answers before it has settled on its filer."""
    with contextlib.suppress(OSError):
        s3fs.S3FileSystem().pipe("bucket/ready", bytes(2**20))
        return True


@pytest.fixture
def s3(s3_port):
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def prefix(s3, shared_model):
    prefix = f"s3://bucket/{uuid.uuid4().hex}"
    s3.put(f"{shared_model}/", f"{prefix}/model/", recursive=True)
    return prefix


def test_from_and_to_s3_with_dropped_connections(s3_port, prefix, reference, tmp_path):
    with serving(proxy := DroppingProxy(s3_port, 600_000)) as front:
        env = s3_environment(front)
        run("quantize", f"{prefix}/model", f"{prefix}/out.zarr", env=env)
        drops = proxy.drops
        run("export", f"{prefix}/out.zarr", tmp_path / "out", env=env)
    assert proxy.drops > drops > 1
    assert contents(tmp_path / "out") == contents(reference)
    name = "model.layers.0.mlp.switch_mlp.up_proj.scales"
    array = zarr.open(f"{prefix}/out.zarr", mode="r")[name]
    assert array[...].tobytes() == raw_tensors(reference)[name]["data"]
    assert streamq.quantize(f"{prefix}/model", f"{prefix}/out.zarr").already_finished


@pytest.mark.slow
def test_a_store_on_s3_is_resumed_restarted_and_repaired(s3, prefix, shared_model, tmp_path):
    source, store = f"{prefix}/model", f"{prefix}/out.zarr"
    done = interrupt(source, store)
    assert streamq.quantize(shared_model, store).pieces_resumed == done
    streamq.quantize(source, store, bits=16, restart=True)
    s3.pipe(f"{store}/lm_head.weight/c.0.0", b"garbage")
    assert [d.tensor for d in streamq.verify(store, source=source, repair=True).repaired] == [
        "lm_head.weight"
    ]
    s3.get(store, str(tmp_path / "fetched"), recursive=True)
    streamq.quantize(shared_model, tmp_path / "local.zarr", bits=16)
    assert contents(tmp_path / "fetched") == contents(tmp_path / "local.zarr")


def test_another_fine_tune_on_s3_is_refused(s3, prefix, tmp_path):
    interrupt(f"{prefix}/model", tmp_path / "out")
    tuned = generate(tmp_path / "tuned", experts=12, shard_size=500_000, seed=1)
    s3.put(f"{tuned}/", f"{prefix}/model/", recursive=True)
    with pytest.raises(streamq.InputError, match="holds other values"):
        streamq.quantize(f"{prefix}/model", tmp_path / "out")


@pytest.mark.slow
def test_a_lease_keeps_out_a_second_run_and_dies_with_the_first(s3, prefix, tmp_path):
    source, store = generate(tmp_path / "m", layers=1, experts=60), f"{prefix}/out.zarr"
    first = start("quantize", source, store, "--workers", "1")
    wait_until(lambda: s3.glob(f"{store}/.streamq-work/job-*/journal-*"))
    with pytest.raises(streamq.InputError, match="Another streamq run"):
        streamq.quantize(source, store)
    os.kill(first.pid, signal.SIGKILL)
    finish(first, -signal.SIGKILL)
    done = pieces_done(store)
    assert run_json("quantize", source, store)["pieces_resumed"] == done > 0
    assert streamq.verify(store, source=source).ok


@pytest.mark.slow
def test_a_cluster_reads_and_writes_s3(prefix, reference, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_worker(threads=2)
        streamq.quantize(f"{prefix}/model", f"{prefix}/out.zarr", client=cluster.client)
        streamq.export(f"{prefix}/out.zarr", tmp_path / "out", client=cluster.client)
    assert contents(tmp_path / "out") == contents(reference)


@pytest.mark.slow_except("interrupt")
@pytest.mark.parametrize("earlier", [interrupt, streamq.quantize])
def test_an_etag_vouches_only_for_its_own_url(earlier, model, tmp_path):
    tuned = generate(tmp_path / "tuned", experts=12, shard_size=500_000, seed=1)
    for file in (*model.iterdir(), *tuned.iterdir()):
        os.utime(file, (1e9, 1e9))
    with serving(WebServer(tmp_path)) as port:
        earlier(f"http://127.0.0.1:{port}/model", tmp_path / "out")
        with pytest.raises(streamq.InputError, match="holds other values"):
            streamq.quantize(f"http://127.0.0.1:{port}/tuned", tmp_path / "out")
        assert streamq.quantize(f"http://127.0.0.1:{port}/model", tmp_path / "out").pieces_resumed


def test_a_file_of_unknown_size_is_not_copied_as_an_empty_one(shared_model, tmp_path):
    server = WebServer(shared_model)

    class Streaming(server.RequestHandlerClass):
        def send_header(self, name, value):
            if name != "Content-Length" or not self.path.endswith("tokenizer.json"):
                super().send_header(name, value)

    server.RequestHandlerClass = Streaming
    with serving(server) as port, pytest.raises(streamq.InputError, match=r"json: .* its size"):
        streamq.quantize(f"http://127.0.0.1:{port}/", tmp_path / "out")


def test_forbidden_means_absent_only_beside_files_that_are_served(model, reference, tmp_path):
    server = WebServer(tmp_path)

    class Bucket(server.RequestHandlerClass):
        def send_error(self, code):
            super().send_error(403)

    server.RequestHandlerClass = Bucket
    with serving(server) as port:
        streamq.quantize(f"http://127.0.0.1:{port}/model", tmp_path / "out")
        with pytest.raises(streamq.InputError, match="access was refused"):
            streamq.plan(f"http://127.0.0.1:{port}/private")
    assert contents(tmp_path / "out") == contents(reference)


@pytest.mark.parametrize("url", ["http://[::1/m", "http://127.0.0.1:99999/m", "s3://[/m.zarr"])
def test_a_malformed_url_is_refused_at_once(url):
    for command in (streamq.plan, streamq.verify):
        with pytest.raises(streamq.InputError, match="no valid host or port"):
            command(url)
