"""`calibrate` and `eval` on a full disk."""

import errno
import tempfile
from unittest import mock

import pytest
from generate_checkpoint import generate
from support.files import fill_disk

pytest.importorskip("transformers")

import streamq
from streamq.api.quality import calibrate, evaluate
from streamq.forward import forward_pass
from streamq.forward.states import States
from streamq.importance import calibration_work

SMALL = {"tokens": 32, "context": 16}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("source") / "model", "llama")


@pytest.mark.parametrize("layers_done", [0, 1])
def test_calibrate_names_its_output(layers_done, source, tmp_path, monkeypatch):
    def sync(_):  # Each layer saves two files.
        if synced.call_count > 2 * layers_done:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(calibration_work, "sync_drive", synced := mock.Mock(side_effect=sync))
    with pytest.raises(streamq.StreamqError) as raised:
        calibrate(source, tmp_path / "imatrix.gguf", **SMALL)
    assert str(raised.value).startswith(f"{tmp_path}/imatrix.gguf: No space left")
    assert ("work is kept" in str(raised.value)) == bool(layers_done)


def test_eval_names_the_temporary_folder_and_makes_no_folder_there(source, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text("w1 w2 w3 " * 20)
    monkeypatch.setattr(forward_pass, "States", lambda _, folder: States(True, folder))
    monkeypatch.setattr(tempfile, "mkdtemp", None)  # A kill would leave it behind.
    fill_disk(monkeypatch)
    with pytest.raises(streamq.StreamqError, match="set TMPDIR") as raised:
        evaluate(source, [source], text=text, **SMALL)
    assert str(raised.value).startswith(f"{tempfile.gettempdir()}: No space left")
    assert "kept" not in str(raised.value)
