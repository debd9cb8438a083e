"""What macOS and its volumes do otherwise, imitated on Linux."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import time
import unicodedata
from pathlib import Path

import psutil
import pytest
from generate_checkpoint import generate
from support.files import contents
from support.interrupting import interrupt
from support.like_macos import litter

import streamq
from streamq.containers import local_folder
from streamq.containers.folder import Span
from streamq.containers.local_folder import LocalFolder
from streamq.engine.runners import worker_check
from streamq.engine.state import journal, lease
from streamq.families import registry


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """More matrices than a Mac may have files open, each large enough to be mapped."""
    folder = tmp_path_factory.mktemp("portable") / "model"
    return generate(folder, "granitemoe", 1, 90, 256, 128, for_gguf=True, shard_size=2_000_000)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("small") / "model", "llama", 1, for_gguf=True)


def test_jobs_run_resume_and_verify_without_linux(source, tmp_path):
    names = ("mlx", "store.zarr")
    for name in names:
        streamq.quantize(source, tmp_path / "linux" / name, method="search")
    litter(littered := shutil.copytree(source, tmp_path / "model"))
    outputs = [tmp_path / "mac" / name for name in names]
    command = [sys.executable, "-m", "support.like_macos", littered, *outputs]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    found = contents(tmp_path / "mac")
    own = {name: data for name, data in found.items() if not Path(name).name.startswith(".")}
    assert own == contents(tmp_path / "linux")


def test_finder_does_not_keep_the_work_folder(shared_model, tmp_path):
    interrupt(shared_model, tmp_path / "out")
    (tmp_path / "out/.streamq-work/.DS_Store").touch()
    streamq.quantize(shared_model, tmp_path / "out")
    assert not (tmp_path / "out/.streamq-work").exists()


def test_the_root_of_an_empty_volume_is_an_output(shared_model, tmp_path):
    for name in (".Spotlight-V100", ".Trashes", ".fseventsd", "System Volume Information"):
        (tmp_path / name).mkdir()
    streamq.quantize(shared_model, tmp_path)
    assert streamq.verify(tmp_path).ok


def test_litter_is_not_a_second_gguf_model(small, tmp_path):
    streamq.quantize(small, tmp_path / "m.gguf", recipe="BF16")
    litter(tmp_path)
    assert streamq.plan(tmp_path, to="gguf").weights == streamq.plan(small).weights


def test_litter_in_the_package_is_neither_a_family_nor_code(tmp_path, monkeypatch):
    package = Path(streamq.__file__).parent
    copy = shutil.copytree(package, tmp_path / "streamq", ignore=shutil.ignore_patterns("__pyc*"))
    litter(copy)

    def seen():
        names = registry.family_names(), registry.base_names()
        return names, worker_check.build_name.__wrapped__()

    before = seen()
    monkeypatch.setattr(registry, "FOLDER", copy / "families")
    monkeypatch.setattr(worker_check, "__file__", copy / "engine/runners/worker_check.py")
    assert seen() == before
    with pytest.raises(streamq.InputError) as refusal:
        streamq.plan(generate(tmp_path / "model", "llama", 1, model_type="unknown"), to="gguf")
    assert "llama" in str(refusal.value) and "._" not in str(refusal.value)


@pytest.mark.parametrize(
    "respell", [str.capitalize, lambda name: unicodedata.normalize("NFD", name)]
)
@pytest.mark.parametrize("shard_size", [None, 100_000])
def test_a_gguf_file_is_found_under_another_spelling(
    respell, shard_size, small, tmp_path, monkeypatch
):
    """Such a volume opens a name as it was typed, and lists it as it was stored."""
    output, listed = tmp_path / "mod\u00e8le.gguf", Path.iterdir
    written = streamq.quantize(small, output, recipe="BF16", shard_size=shard_size).output
    Path(f"{output}.streamq-manifest.json").unlink()

    def respelled(folder):
        return (p.with_name(respell(p.name)) if folder == tmp_path else p for p in listed(folder))

    monkeypatch.setattr(Path, "iterdir", respelled)
    with pytest.raises(streamq.InputError, match="overlaps the source"):
        streamq.quantize(written, output, recipe="F16")


def test_no_transfer_is_larger_than_macos_allows(tmp_path, monkeypatch):
    def limited(call, size_of):
        def checked(descriptor, data, offset):
            assert size_of(data) <= 100
            return call(descriptor, data, offset)

        return checked

    monkeypatch.setattr(local_folder, "LARGEST_TRANSFER", 100)
    monkeypatch.setattr(os, "pwrite", limited(os.pwrite, len))
    monkeypatch.setattr(os, "preadv", limited(os.preadv, lambda views: len(views[0])))
    folder, data = LocalFolder(tmp_path), bytes(range(256))
    folder.create("file", data)
    assert folder.read(Span("file", 3, 250)).tobytes() == data[3:253]


def test_a_volume_without_full_syncs_gets_plain_ones(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    monkeypatch.setattr(os, "fsync", synced.append)
    LocalFolder(tmp_path).sync([])
    assert synced


def test_a_drive_that_fails_to_empty_its_cache_fails_the_sync(tmp_path, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", failing)
    with pytest.raises(OSError, match="Input/output"):
        LocalFolder(tmp_path).sync([])


def test_a_store_does_not_empty_the_drives_cache_for_each_array(source, tmp_path, monkeypatch):
    streamq.quantize(source, tmp_path / "out", to="safetensors")
    calls = []
    monkeypatch.setattr(local_folder, "sync_drive", calls.append)
    monkeypatch.setattr(journal, "_PAUSE_ON_DISK", 60)
    monkeypatch.setattr(journal, "LONGEST_BACKLOG", 60)
    streamq.export(tmp_path / "out", tmp_path / "out.zarr")
    assert len(calls) < len(list(tmp_path.glob("out.zarr/*/zarr.json"))) / 2


def test_ctrl_c_does_not_wait_for_every_file_to_be_synced(tmp_path, monkeypatch):
    synced = []

    def sync(_, name):
        if name == "0":
            raise KeyboardInterrupt
        time.sleep(0.01)
        synced.append(name)

    monkeypatch.setattr(LocalFolder, "_sync_one", sync)
    with pytest.raises(KeyboardInterrupt):
        LocalFolder(tmp_path).sync(map(str, range(16_000)))
    assert len(synced) < 8000


def test_two_macs_of_one_name_are_two_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "Path", lambda path: tmp_path / "no proc")
    here = lease._this_host()
    assert lease._this_host() == here
    monkeypatch.setattr(psutil, "boot_time", lambda: 1.0)
    assert lease._this_host() != here
