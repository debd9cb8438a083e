import numpy as np
import pytest
import zarr
from generate_checkpoint import generate
from support.files import contents, flip_bit, load_tensors, raw_tensors
from support.interrupting import interrupt

import streamq
from streamq.containers.local_folder import LocalFolder
from streamq.engine import tasks
from streamq.engine.makers import Slot
from streamq.engine.sinks import Chunks
from streamq.engine.state.lock import locked

STACK = "model.layers.1.mlp.switch_mlp.up_proj.weight"


@pytest.fixture
def store(shared_model, tmp_path):
    streamq.quantize(shared_model, tmp_path / "store.zarr")
    return tmp_path / "store.zarr"


@pytest.mark.quick
@pytest.mark.filterwarnings("error")
def test_plain_zarr_reads_the_packed_tensors(small_pieces, store, reference):
    expected, group = raw_tensors(reference), zarr.open(store, mode="r")
    assert set(group) == set(expected)
    for name, tensor in expected.items():
        for array in (group[name], zarr.open(store / name, mode="r")):
            assert (list(array.shape), array.attrs["dtype"]) == (tensor["shape"], tensor["dtype"])
            assert array[...].tobytes() == tensor["data"]


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"to": "safetensors", "bits": 3, "shard_size": "90KB"}])
def test_export_equals_the_direct_output(options, shared_model, small_pieces, tmp_path):
    streamq.quantize(shared_model, tmp_path / "direct", **options)
    streamq.quantize(shared_model, tmp_path / "s.zarr", **options)
    streamq.export(tmp_path / "s.zarr", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "direct")
    assert streamq.export(tmp_path / "s.zarr", tmp_path / "out").already_finished


def test_an_export_resumes(store, reference, tmp_path, monkeypatch):
    def stop(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    with pytest.raises(KeyboardInterrupt):
        streamq.export(store, tmp_path / "out", progress=stop)
    assert streamq.export(store, tmp_path / "out").pieces_resumed
    assert contents(tmp_path / "out") == contents(reference)


def test_damage_is_never_exported_or_decoded(store, tmp_path):
    flip_bit(store / STACK / "c.3.0.0", 5)
    with pytest.raises(streamq.InputError, match=f"{STACK} is damaged"):
        streamq.export(store, tmp_path / "out")
    assert not (tmp_path / "out/config.json").exists()
    (store / STACK / "c.4.0.0").unlink()
    experts = streamq.open(store)[STACK]
    assert experts[2].compute().any()
    for expert in (3, 4):
        with pytest.raises(streamq.InputError):
            experts[expert].compute()


def test_an_unfinished_store_does_not_open(shared_model, tmp_path):
    interrupt(shared_model, tmp_path / "s.zarr")
    for path in (tmp_path / "s.zarr", tmp_path / "s.zarr/model.layers.0.self_attn.q_proj.weight"):
        assert path.is_dir()
        with pytest.raises(FileNotFoundError):
            zarr.open(path, mode="r")
    with pytest.raises(streamq.StreamqError, match="unfinished"):
        streamq.open(tmp_path / "s.zarr")


def test_one_expert_is_read_alone(tmp_path, monkeypatch):
    source, name = (
        generate(tmp_path / "m", experts=12, fused=True),
        "model.layers.0.mlp.experts.down_proj",
    )
    streamq.quantize(source, tmp_path / "out")
    exact = load_tensors(source)[name][7].astype(np.float32)
    before = streamq.open(source)[name]
    after = streamq.open(tmp_path / "out")["model.layers.0.mlp.switch_mlp.down_proj.weight"]
    decoded = after.compute()[7]
    assert np.linalg.norm(decoded - exact) < 0.1 * np.linalg.norm(exact)
    sizes, read = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda self, s: sizes.append(s.size) or read(self, s))
    np.testing.assert_array_equal(before[7].compute(), exact)
    np.testing.assert_array_equal(after[7].compute(), decoded)
    assert sum(sizes) == exact.size * (16 + 4.5) / 8


def test_a_task_that_outlives_its_run_cannot_overwrite_a_chunk(tmp_path):
    def write(fence, byte):
        Chunks(fence).write([Slot("a/c.0", 0, 1)], [np.array([byte], np.uint8)])

    with locked(LocalFolder(tmp_path)) as old:
        pass
    with locked(LocalFolder(tmp_path)) as new:
        write(old, 1)
        write(new, 2)
        with pytest.raises(streamq.StreamqError, match="taken it over"):
            write(old, 1)
    assert (tmp_path / "a/c.0").read_bytes() == b"\2"


def test_a_renamed_store_is_still_resumed_and_repaired_as_one(store, shared_model, tmp_path):
    interrupt(shared_model, tmp_path / "s.zarr")
    moved = (tmp_path / "s.zarr").rename(tmp_path / "moved")
    assert streamq.quantize(shared_model, moved).pieces_resumed
    (moved / "zarr.json").unlink()
    repaired = streamq.verify(moved, source=shared_model, repair=True).repaired
    assert [damage.file for damage in repaired] == ["zarr.json"]
    assert contents(moved) == contents(store)


def test_a_root_that_zarr_left_does_not_make_a_store(shared_model, tmp_path):
    streamq.quantize(shared_model, tmp_path / "out")
    zarr.open_group(tmp_path / "out")
    assert streamq.verify(tmp_path / "out").ok


def test_a_task_that_outlives_its_run_does_not_bring_back_a_moved_store(tmp_path):
    with locked(LocalFolder(tmp_path / "s.zarr")) as fence:
        (tmp_path / "s.zarr").rename(tmp_path / "moved.zarr")
        with pytest.raises(FileNotFoundError):
            Chunks(fence).write([Slot("a/c.0", 0, 1)], [np.array([1], np.uint8)])
    assert not (tmp_path / "s.zarr").exists()


def test_resuming_redoes_a_chunk_that_has_grown(shared_model, tmp_path):
    store = tmp_path / "out.zarr"
    interrupt(shared_model, store)
    for chunk in store.glob("*/c.*"):
        chunk.write_bytes(chunk.read_bytes() + b"x")
    streamq.quantize(shared_model, store)
    assert streamq.verify(store).ok
