"""A calibration and a tuning that a release left unfinished. See test_stored_formats.py."""

import numpy as np
import pytest
from llama_oracle import gguf
from support.files import raw_tensors
from support.stored import assert_as_unbroken, copy_of_samples, never_moved, resume_killed_job

import streamq
from streamq.api.quality import calibrate
from streamq.importance import calibration
from streamq.methods.tune import descent, matrices


@pytest.fixture
def stored(tmp_path):
    return copy_of_samples(tmp_path)


@pytest.mark.parametrize(
    ("unfinished", "finished"),
    [
        ("calibration/interrupted.gguf", "calibration/finished.gguf"),
        ("991e5a5/calibration.gguf", "991e5a5/imatrix.gguf"),
    ],
)
def test_a_calibration_continues(unfinished, finished, stored, monkeypatch):
    """It does so only with the same files and the same transformers."""
    monkeypatch.setattr(calibration.transformers, "__version__", "5.27.1")
    source, output = stored / "two-layers", stored / unfinished
    with never_moved(source / "model.safetensors"):
        result = calibrate(source, output, text=stored / "text.txt", tokens=32, context=16)
    assert result.layers_resumed == 1
    found, whole = (gguf.GGUFReader(f).tensors for f in (output, stored / finished))
    for own, expected in zip(found, whole, strict=True):
        assert own.name == expected.name
        np.testing.assert_allclose(own.data, expected.data, 1e-3, 1e-6)


def test_a_tuning_continues(stored, monkeypatch):
    descents = []
    monkeypatch.setattr(matrices, "descend", lambda *a: descents.append(descent.descend(*a)))
    source, output = stored / "two-layers", stored / "tuning-interrupted"
    options = {"group_size": 32, "text": stored / "text.txt", "iters": 2, "tokens": 32}
    streamq.quantize(source, output, **options)
    assert len(descents) == 3  # The second layer's attention, and its two experts.
    assert streamq.verify(output, source=source).ok
    found, whole = raw_tensors(output), raw_tensors(stored / "tuning-finished")
    assert found.keys() == whole.keys()
    # What is tuned now may differ, since torch's sums depend on the CPU.
    assert all(found[name] == whole[name] for name in whole if ".layers.1." not in name)


def test_a_tuning_that_was_killed_keeps_its_finished_layer(stored):
    result, stages = resume_killed_job(stored, "tuning")
    done, total = stages["tuning"]
    assert 2 * done == total
    assert streamq.verify(result.output, source=stored / "two-layers").ok


def test_a_job_that_was_killed_after_tuning_tunes_no_more(stored):
    result, stages = resume_killed_job(stored, "tuned-writing")
    done, total = stages["tuning"]
    assert done == total and result.pieces_resumed > 0
    assert_as_unbroken(result, "tuned-writing")


def test_tuned_symmetric_integers_are_the_same_job_still(stored):
    """They were encoded anew, where a job without text repacks them."""
    source, output = stored / "991e5a5/int4-source", stored / "991e5a5/int4-tuned"
    options = {"group_size": 32, "text": stored / "text.txt", "iters": 2, "tokens": 32}
    assert streamq.quantize(source, output, to="compressed-tensors", **options).already_finished
    assert streamq.verify(output, source=source).ok


def test_what_a_job_did_not_tune_keeps_its_rounding(stored, monkeypatch):
    source, output = stored / "two-layers", stored / "out"
    options = {"group_size": 32, "text": stored / "text.txt", "iters": 1, "tokens": 32}
    with monkeypatch.context() as patch:  # As the first release chose for most families.
        patch.setattr("streamq.methods._default_method", lambda _: ("rtn", None))
        streamq.quantize(source, output, **options)
    assert streamq.quantize(source, output, **options).already_finished
    assert streamq.verify(output, source=source).ok
