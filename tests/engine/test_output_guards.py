"""Where no target may write, and what each does on a full disk."""

import errno
import os
import shutil
from collections import namedtuple

import pytest
from support.files import contents, looks_finished
from support.interrupting import interrupt
from support.targets import TARGETS, convert, options_for, plan_for, tiny_model

import streamq
from streamq.engine import tasks

FOLDERS = [(target, name) for target in TARGETS for name in ("out", "out.zarr")]
every_folder = pytest.mark.parametrize(("target", "name"), FOLDERS)
every_output = pytest.mark.parametrize(("target", "name"), [*FOLDERS, ("gguf", "out.gguf")])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("clean") / "model", "llama", layers=1)


@every_folder
def test_the_source_is_never_the_output(target, name, clean, tmp_path):
    source = shutil.copytree(clean, tmp_path / name)
    (tmp_path / f"link-{name}").symlink_to(source)
    before = contents(source)
    for path in (name, f"link-{name}", f"{name}/{name}", f"link-{name}/../{name}/", "."):
        for restart in (False, True):
            with pytest.raises(streamq.InputError, match="overlaps the source"):
                convert(target, source, f"{tmp_path}/{path}", restart=restart)
    assert contents(source) == before
    assert not (source / name).exists()


@every_output
def test_an_output_that_the_source_links_into_is_refused(target, name, clean, tmp_path):
    source, output = shutil.copytree(clean, tmp_path / "source"), tmp_path / name
    weights = output if name.endswith(".gguf") else output / "model.safetensors"
    weights.parent.mkdir(exist_ok=True)
    (source / "model.safetensors").rename(weights)
    (source / "model.safetensors").symlink_to(weights)
    with pytest.raises(streamq.InputError, match="overlaps the source"):
        convert(target, source, output, restart=True)
    assert contents(source) == contents(clean)


@every_folder
def test_files_added_to_a_job_stay_and_block_nothing(target, name, clean, tmp_path):
    interrupt(clean, output := tmp_path / name, **options_for(target))
    (output / "notes.txt").write_text("mine")
    for restart in (False, True):
        assert not convert(target, clean, output, restart=restart).already_finished
    assert (output / "notes.txt").read_text() == "mine"


@every_folder
def test_someone_elses_files_are_never_touched(target, name, clean, tmp_path):
    output = tmp_path / name
    output.mkdir()
    for file, restarts, then in (
        ("config.json", [False, True], interrupt),
        ("more.safetensors", [False, True], streamq.quantize),
        ("more.safetensors", [True], None),
    ):
        (output / file).write_text("mine")
        before = contents(output)
        for restart in restarts:
            with pytest.raises(streamq.InputError, match=f"(?s)did not write.*{file}"):
                convert(target, clean, output, restart=restart)
        assert contents(output) == before
        (output / file).unlink()
        if then:
            then(clean, output, **options_for(target))


@every_folder
def test_an_output_that_is_a_file_is_refused(target, name, clean, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(streamq.InputError, match="not a folder"):
        convert(target, clean, tmp_path / name, restart=True)
    assert contents(tmp_path) == {name: b"mine"}


@every_output
def test_too_little_disk_is_refused_with_both_numbers(target, name, clean, tmp_path, monkeypatch):
    needed = plan_for(target, clean, tmp_path / name).disk_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1234))
    with pytest.raises(streamq.StreamqError, match=f"needs {needed:,} bytes.*1,234 are free"):
        convert(target, clean, tmp_path / name)
    assert not list(tmp_path.iterdir())


@every_output
def test_a_disk_that_fills_up_leaves_a_job_that_resumes(target, name, clean, tmp_path, monkeypatch):
    def write(descriptor, data, offset):
        if is_full and len(data) > 10_000:  # The journal's lines still fit in its last block.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    def fill(stage, done, total):
        nonlocal is_full
        is_full |= stage == "writing" and done > total / 4

    is_full, pwrite, output = False, os.pwrite, tmp_path / "full [é]" / name
    convert(target, clean, tmp_path / "roomy" / name)
    monkeypatch.setattr(os, "pwrite", write)
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 1)
    with pytest.raises(streamq.StreamqError, match=r"No space left.*same command again"):
        convert(target, clean, output, workers=1, progress=fill)
    assert not (looks_finished(output) or list(output.parent.rglob("*.gguf")))
    is_full = False
    assert convert(target, clean, output).pieces_resumed
    assert contents(output.parent) == contents(tmp_path / "roomy")
