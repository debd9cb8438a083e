"""Jobs that began when streamq passed a config on as it was spelled."""

from contextlib import contextmanager

import pytest
from generate_checkpoint import generate
from support.files import contents
from support.interrupting import interrupt
from support.plans import without_update

import streamq
from streamq.families import recognition
from streamq.planning.settings import WITH_METADATA

YARN = {"rope_type": "yarn", "factor": 32.0}
FINGERPRINTS = {"mlx": "2156d54b983c50c4", "gguf": "75a14d17c7ebef52"}  # As 991e5a5 gave them.


@contextmanager
def as_first_released():
    real = recognition.config_in
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recognition, "config_in", lambda *given: real(*given).literal())
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    changes = {"rope_scaling": YARN, "original_max_position_embeddings": 128}
    return generate(tmp_path_factory.mktemp("yarn") / "source", "llama", for_gguf=True, **changes)


@pytest.mark.parametrize("to", FINGERPRINTS)
def test_an_unfinished_job_keeps_its_pieces_and_gets_the_right_config(
    to, source, monkeypatch, tmp_path
):
    without_update(monkeypatch, WITH_METADATA)
    options = {"to": to, "method": "rtn"}
    with as_first_released():
        done = interrupt(source, tmp_path / "out", **options)
    result = streamq.quantize(source, tmp_path / "out", **options)
    assert (result.fingerprint, result.pieces_resumed) == (FINGERPRINTS[to], done)
    streamq.quantize(source, tmp_path / "unbroken", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert streamq.quantize(source, tmp_path / "out", **options).already_finished


@pytest.mark.parametrize("to", FINGERPRINTS)
def test_a_finished_output_is_not_passed_as_right(to, source, tmp_path):
    with as_first_released():
        streamq.quantize(source, tmp_path / "out", to=to, method="rtn")
    assert streamq.verify(tmp_path / "out", source=source).ok
    with pytest.raises(
        streamq.InputError, match=r"(?s)earlier streamq wrote its config.*--restart"
    ):
        streamq.quantize(source, tmp_path / "out", to=to, method="rtn")
