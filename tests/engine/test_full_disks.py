"""A failed write names the disk that is full, and speaks of kept work only where there is some."""

import errno
import os
import re
import shutil
import tempfile

import pytest
from generate_checkpoint import generate
from support.files import fill_disk

import streamq
from streamq.engine import tasks

KEPT = "finished work is kept"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("source") / "model", "llama", layers=3)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()


def failure(work, *arguments, **options):
    with pytest.raises(streamq.StreamqError, match="No space left") as raised:
        work(*arguments, workers=1, **options)
    return str(raised.value)


def test_work_without_an_output_names_the_temporary_folder(source, tmp_path, monkeypatch):
    fill_disk(monkeypatch)
    message = failure(streamq.plan, source, bpw=5)
    assert message.startswith(f"{tmp_path}/temporary: ")
    assert "set TMPDIR" in message
    assert KEPT not in message


@pytest.mark.parametrize("options", [{"bpw": 5}, {"method": "search"}, {"method": "rtn"}], ids=str)
def test_work_is_kept_only_once_there_is_some(options, source, tmp_path, monkeypatch):
    def fill_midway(_, done, total):
        if done > total / 2:
            fill_disk(monkeypatch)

    output = tmp_path / "out"
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 1)
    with monkeypatch.context() as patch:
        fill_disk(patch)
        first = failure(streamq.quantize, source, output, **options)
    second = failure(streamq.quantize, source, output, progress=fill_midway, **options)
    assert first.startswith(f"{output}: ")
    assert second.startswith(f"{output}: ")
    assert (KEPT in first, KEPT in second) == (False, True)


def test_exporting_decoding_and_repairing_name_the_output(source, tmp_path, monkeypatch):
    store, output = tmp_path / "store.zarr", tmp_path / "out"
    streamq.quantize(source, store, method="rtn")
    streamq.export(store, output)
    shutil.copytree(output, damaged := tmp_path / "damaged")
    (damaged / "model.safetensors").unlink()
    fill_disk(monkeypatch)
    for name, message in {
        "exported": failure(streamq.export, store, tmp_path / "exported"),
        "decoded": failure(streamq.dequantize, output, tmp_path / "decoded"),
        "damaged": failure(streamq.verify, damaged, source=source, repair=True),
    }.items():
        assert message.startswith(f"{tmp_path / name}: ")
        assert KEPT not in message


def test_a_limit_on_the_size_of_files_is_no_full_disk(source, tmp_path, monkeypatch):
    fill_disk(monkeypatch, errno.EFBIG)
    with pytest.raises(streamq.StreamqError, match=re.escape(os.strerror(errno.EFBIG))) as raised:
        streamq.quantize(source, tmp_path / "out", method="rtn")
    assert "takes larger files" in str(raised.value)
