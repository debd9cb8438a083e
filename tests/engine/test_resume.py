import errno
import fcntl
import os
import shutil
import socket
import sys
import threading

import pytest
from generate_checkpoint import generate
from support.files import contents, edit_json, edit_tensors, flip_bit, load_tensors
from support.interrupting import interrupt

import streamq
from streamq.api import status
from streamq.codecs.affine import Affine
from streamq.containers.local_folder import LocalFolder
from streamq.engine import tasks
from streamq.engine.assembly import FinishFile
from streamq.engine.state import lease
from streamq.engine.state.lock import Fence, locked

earlier_runs = pytest.mark.parametrize("earlier", [interrupt, streamq.quantize])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_finished_job_is_left_alone_and_its_source_is_not_read(model, any_output):
    streamq.quantize(model, any_output)
    before, stages = stamps(any_output), []
    result = streamq.quantize(model, any_output, progress=lambda stage, *_: stages.append(stage))
    assert result.already_finished
    assert not stages
    assert stamps(any_output) == before


def test_a_finished_job_that_lost_a_file_is_not_called_finished(model, tmp_path):
    streamq.quantize(model, tmp_path / "out")
    (tmp_path / "out/model.safetensors").unlink()
    with pytest.raises(streamq.StreamqError, match=r"model\.safetensors: it is missing"):
        streamq.quantize(model, tmp_path / "out")


@pytest.mark.quick
@earlier_runs
def test_a_copy_of_the_source_serves(earlier, shared_model, model, reference, tmp_path):
    earlier(shared_model, tmp_path / "out")
    (tmp_path / "out").rename(tmp_path / "moved")
    assert streamq.quantize(model, tmp_path / "moved", workers=3, memory="1GB").pieces_resumed
    assert contents(tmp_path / "moved") == contents(reference)


@pytest.mark.quick
@earlier_runs
def test_another_fine_tune_is_refused_even_with_the_same_times(
    earlier, model, any_output, tmp_path
):
    earlier(model, any_output)
    tuned = generate(tmp_path / "tuned", experts=12, shard_size=500_000, seed=1)
    for file in model.glob("*.safetensors"):
        times = file.stat()
        file.write_bytes((tuned / file.name).read_bytes())
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(streamq.InputError, match=r"(?s)holds other values.*--restart"):
            streamq.quantize(model, any_output)
    assert not streamq.quantize(model, any_output, restart=True).pieces_resumed
    assert streamq.verify(any_output, source=tuned).ok


@pytest.mark.quick
@earlier_runs
def test_each_change_is_named(earlier, model, any_output, monkeypatch):
    def refused(cause, **options):
        with pytest.raises(streamq.InputError, match=cause):
            streamq.quantize(model, any_output, **options)

    earlier(model, any_output)
    before = contents(any_output)
    refused("--bits was 4, and is now 3", bits=3)
    refused("--to was mlx, and is now safetensors", to="safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(Affine, "version", 2)
        refused("version of codec affine-4-g64 was 1, and is now 2")
    edit_json(model / "config.json", lambda config: config.update(rope_theta=5.0))
    refused(r"config\.json changed")
    assert contents(any_output) == before


@earlier_runs
def test_a_restart_leaves_nothing_of_the_old_job(earlier, shared_model, any_output, tmp_path):
    earlier(shared_model, any_output, shard_size="100KB")
    streamq.quantize(shared_model, any_output, bits=16, restart=True)
    fresh = tmp_path / "fresh" / any_output.name
    streamq.quantize(shared_model, fresh, bits=16)
    assert contents(any_output) == contents(fresh)
    assert len(list(any_output.iterdir())) == len(list(fresh.iterdir()))


def test_journaled_bytes_that_the_disk_lost_are_made_again(shared_model, any_output):
    done = interrupt(shared_model, any_output)
    lost = [*any_output.glob(".streamq-work/*/*.part"), *any_output.glob("model.layers.0*/c*")]
    for file in lost:
        file.write_bytes(bytes(file.stat().st_size))
    assert streamq.quantize(shared_model, any_output).pieces_resumed < done
    assert streamq.verify(any_output, source=shared_model).ok


@pytest.mark.quick
def test_a_flipped_bit_in_the_journal_costs_one_piece(shared_model, reference, tmp_path):
    done = interrupt(shared_model, tmp_path / "out")
    flip_bit(next(tmp_path.glob("out/.streamq-work/*/journal-*")), 8 * 60)
    assert streamq.quantize(shared_model, tmp_path / "out").pieces_resumed == done - 1
    assert contents(tmp_path / "out") == contents(reference)


@pytest.fixture(params=["flock", "lease"])
def any_lock(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    if request.param == "lease":
        monkeypatch.setattr(fcntl, "flock", unsupported)
        monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)


def test_a_second_run_is_refused_while_status_works(any_lock, shared_model, reference, tmp_path):
    output, reached, release = tmp_path / "out", threading.Event(), threading.Event()

    def hold(stage, done, total):
        if done:
            reached.set()
            release.wait(60)

    first = threading.Thread(target=lambda: streamq.quantize(shared_model, output, progress=hold))
    first.start()
    try:
        assert reached.wait(60)
        assert status(output).state == "running"
        for restart in (False, True):
            with pytest.raises(streamq.InputError, match="Another streamq run"):
                streamq.quantize(shared_model, output, restart=restart)
    finally:
        release.set()
        first.join()
    assert status(output).state == "finished"
    assert contents(output) == contents(reference)


def test_a_lease_from_another_host_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0.3)
    folder = LocalFolder(tmp_path)
    folder.create(".streamq-work/lease-00000007", b'{"host":"elsewhere","pid":1,"token":"t"}')
    with lease.leased(folder):
        assert list(folder.list(".streamq-work")) == ["lease-00000008"]


def test_a_run_whose_output_was_replaced_does_not_publish(shared_model, tmp_path):
    output = tmp_path / "out.zarr"

    def take_over(stage, done, total):
        if done == total:
            shutil.rmtree(output)
            with locked(LocalFolder(output)):
                pass

    with pytest.raises(streamq.StreamqError):
        streamq.quantize(shared_model, output, progress=take_over)
    assert not (output / "zarr.json").exists()


def test_a_source_swapped_in_mid_run_and_swapped_back_leaves_no_trace(
    shared_model, any_output, tmp_path, monkeypatch
):
    def point_at(model):
        latest.unlink(missing_ok=True)
        latest.symlink_to(model)

    def swap(stage, done, total):
        if done > total / 2:
            point_at(tuned)

    latest = tmp_path / "latest"
    tuned = generate(tmp_path / "tuned", experts=12, shard_size=500_000, seed=1)
    point_at(shared_model)
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    with pytest.raises(streamq.StreamqError, match="changed while it was being read"):
        streamq.quantize(latest, any_output, workers=1, progress=swap)
    point_at(shared_model)
    streamq.quantize(latest, any_output)
    assert streamq.verify(any_output, source=shared_model).ok


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 9)])
@pytest.mark.parametrize("name", ["lm_head.weight/c.1.0", "lm_head.scales/zarr.json", "zarr.json"])
def test_a_store_that_lost_a_file_is_not_called_finished(
    name, harm, shared_model, small_pieces, tmp_path
):
    streamq.quantize(shared_model, tmp_path / "out.zarr")
    assert streamq.quantize(shared_model, tmp_path / "out.zarr").already_finished
    harm(tmp_path / "out.zarr" / name)
    with pytest.raises(streamq.StreamqError, match=f"(?s)has changed since.*- {name}: "):
        streamq.quantize(shared_model, tmp_path / "out.zarr")


def test_a_file_in_mid_repair_is_not_called_finished(shared_model, reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "out")
    LocalFolder(output).write_at("model.safetensors", 0, bytes(8))
    with pytest.raises(streamq.StreamqError, match="its header is damaged"):
        streamq.quantize(shared_model, output)


def test_a_live_lease_holds_in_a_container_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    folder = LocalFolder(tmp_path)
    with monkeypatch.context() as container:
        container.setattr(os, "getpid", lambda: 2**22 + 1)  # No process here has it.
        other = socket.gethostname() if sys.platform == "linux" else "elsewhere"
        container.setattr(lease, "_this_host", lambda: other)
        with lease.leased(folder):
            container.undo()
            with pytest.raises(lease.HeldError), lease.leased(folder):
                pass


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_tied_head_that_changed_after_the_job_is_noticed(dtype, model, tmp_path):
    def tie(factor):
        head = load_tensors(model)["model.embed_tokens.weight"].astype("float32") * factor
        edit_tensors(model, lambda tensors: tensors.update({"lm_head.weight": head.astype(dtype)}))

    edit_json(model / "config.json", lambda config: config.update(tie_word_embeddings=True))
    tie(1)
    streamq.quantize(model, output := tmp_path / "out")
    assert streamq.verify(output, source=model).ok
    tie(2)
    [difference] = streamq.verify(output, source=model).source_differences
    assert "lm_head.weight" in difference
    with pytest.raises(streamq.InputError, match=r"lm_head\.weight holds other values"):
        streamq.quantize(model, output)


@pytest.mark.parametrize(
    ("name", "text"),
    [("lease-x", b""), ("lease-00000001", b'{"extra":' + b"[" * 100_000)],
    ids=["stray", "nested"],
)
def test_a_stray_or_garbled_lease_stops_no_run(name, text, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0)
    folder = LocalFolder(tmp_path)
    folder.create(f".streamq-work/{name}", text)
    with lease.leased(folder):
        assert len(folder.list(".streamq-work").keys() - {name}) == 1


def test_a_gguf_name_that_is_too_long_is_explained(shared_model, tmp_path):
    output = tmp_path / ("n" * 300 + ".gguf")
    for call in (streamq.verify, status, lambda path: streamq.quantize(shared_model, path)):
        with pytest.raises(streamq.StreamqError):
            call(output)


def test_assembly_without_locks_says_what_to_do(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    folder = LocalFolder(tmp_path)
    folder.create("part", b"\n")
    with pytest.raises(streamq.StreamqError, match=r"without locks.*\.zarr"):
        FinishFile(folder, Fence(folder, "part"), "part", b"header", [b"staged"])()
    assert (tmp_path / "part").read_bytes() == b"\n"
