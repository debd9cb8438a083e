"""What a release stored must open in every later one. Add samples to stored/; never edit them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.files import contents, flip_bit, load_tensors, raw_tensors

import streamq
from streamq.api import status
from streamq.containers.checksums import checksum

OPTIONS = {"bits": 3, "group_size": 32}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/version-1", tmp_path / "stored")


@pytest.mark.parametrize("name", ["finished", "finished.zarr", "searched"])
def test_a_finished_output_opens_verifies_and_is_repaired(name, stored):
    output, source = stored / name, stored / "source"
    good = contents(output)
    assert streamq.quantize(source, output, **OPTIONS).already_finished
    expected = load_tensors(source)["lm_head.weight"].astype(np.float32)
    np.testing.assert_allclose(streamq.open(output)["lm_head.weight"], expected, atol=0.15)
    damaged = output / max(
        good, key=lambda file: (file.endswith(("tensors", "0")), len(good[file]))
    )
    flip_bit(damaged, 8 * damaged.stat().st_size - 3)
    assert streamq.verify(output, source=source, repair=True).repaired
    assert contents(output) == good


def test_a_store_exports(stored):
    streamq.export(stored / "finished.zarr", stored / "out")
    assert contents(stored / "out") == contents(stored / "finished")


@pytest.mark.parametrize(
    ("name", "whole"), [("interrupted", "finished"), ("searched-interrupted", "searched")]
)
def test_an_interrupted_job_continues(name, whole, stored):
    done = status(stored / name).pieces_done
    assert streamq.quantize(stored / "source", stored / name, **OPTIONS).pieces_resumed == done > 0
    weights = "model.safetensors"
    assert contents(stored / name)[weights] == contents(stored / whole)[weights]


def test_a_tuned_mix_verifies(stored):
    assert streamq.verify(stored / "tuned", source=stored / "source").ok


def test_newer_versions_are_refused_with_advice(stored):
    manifest = stored / "finished/streamq-manifest.json"
    body = (
        manifest.read_bytes()
        .rpartition(b'"checksum"')[0]
        .replace(b'"version":1', b'"version":99', 1)
    )
    manifest.write_bytes(body + b'"checksum":"%b"\n}\n' % checksum(body).encode())
    (stored / "interrupted/.streamq-work/job.json").write_text(json.dumps({"version": 99}))
    for name in ("finished", "interrupted"):
        with pytest.raises(streamq.InputError, match="Upgrade streamq"):
            status(stored / name)


@pytest.mark.parametrize("name", ["by-recipe", "global-scales"])
def test_stored_recipes_give_their_weights_again(name, stored):
    source, output = stored / "source", stored / name
    assert streamq.verify(output, source=source).ok
    streamq.quantize(source, stored / "again", recipe=output / "streamq-manifest.json")
    assert raw_tensors(stored / "again") == raw_tensors(output)


def test_a_recipe_file_and_a_family_file_keep_their_meaning(stored):
    files = {"recipe": stored / "recipe.toml", "family": stored / "family.toml"}
    streamq.quantize(stored / "source", stored / "again", **files)
    assert raw_tensors(stored / "again") == raw_tensors(stored / "by-recipe")
