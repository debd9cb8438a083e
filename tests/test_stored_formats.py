"""What a release stored must open in every later one. Add samples to stored/; never edit them."""

import json
import shutil

import numpy as np
import pytest
from support.files import contents, edit_json, flip_bit, load_tensors, raw_tensors
from support.plans import without_update
from support.stored import assert_as_unbroken, copy_of_samples, resume_killed_job

import streamq
from streamq.api import status
from streamq.containers.checksums import checksum
from streamq.planning.settings import LOW_BIT_BUDGETS, SECOND_SEARCH

OPTIONS = {"bits": 3, "group_size": 32}


@pytest.fixture
def stored(tmp_path):
    return copy_of_samples(tmp_path)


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


def test_a_printed_recipe_keeps_its_meaning(stored):
    files = {"recipe": stored / "printed-recipe.toml", "family": stored / "family.toml"}
    streamq.quantize(stored / "source", stored / "again", **files)
    assert raw_tensors(stored / "again") == raw_tensors(stored / "by-recipe")


def test_a_gguf_output_opens_verifies_and_is_repaired(stored):
    output, source = stored / "gguf/m.gguf", stored / "two-layers"
    good = contents(output.parent)
    assert streamq.quantize(source, output, recipe="Q4_0").already_finished
    expected = load_tensors(source)["model.embed_tokens.weight"].astype(np.float32)
    np.testing.assert_allclose(streamq.open(output)["token_embd.weight"], expected, atol=0.1)
    flip_bit(output, 8 * output.stat().st_size - 3)
    assert streamq.verify(output, source=source, repair=True).repaired
    assert contents(output.parent) == good


def test_an_interrupted_gguf_job_continues(stored):
    output = stored / "gguf-interrupted/m.gguf"
    done = status(output).pieces_done
    assert streamq.quantize(stored / "two-layers", output, recipe="Q4_0").pieces_resumed == done > 0
    assert output.read_bytes() == (stored / "gguf/m.gguf").read_bytes()


def test_an_interrupted_store_continues(stored):
    store = stored / "interrupted.zarr"
    done = status(store).pieces_done
    assert streamq.quantize(stored / "source", store, **OPTIONS).pieces_resumed == done > 0
    streamq.export(store, stored / "out")
    assert raw_tensors(stored / "out") == raw_tensors(stored / "finished")


def stages_with_work(function, *arguments, **options):
    stages = set()
    result = function(
        *arguments, **options, progress=lambda name, done, total: done < total and stages.add(name)
    )
    return stages, result


def test_measured_peaks_are_not_measured_again(stored):
    source, options = stored / "source", {"recipe": "NVFP4A16", "method": "rtn"}
    fresh, _ = stages_with_work(streamq.quantize, source, stored / "fresh", **options)
    resumed, _ = stages_with_work(streamq.quantize, source, stored / "peaks-measured", **options)
    assert fresh - resumed == {"measuring"}
    assert raw_tensors(stored / "peaks-measured") == raw_tensors(stored / "global-scales")


def test_a_budget_uses_the_errors_that_were_kept(stored, monkeypatch):
    """Their file is named after the source's path, so a first run finds that name."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored / "cache"))
    without_update(monkeypatch, LOW_BIT_BUDGETS)  # The fingerprint is of that release's mix.
    without_update(monkeypatch, SECOND_SEARCH)  # Its errors are those of the first search.
    fresh, _ = stages_with_work(streamq.plan, stored / "source", bpw=6)
    (kept,) = (stored / "cache/streamq/budgets").iterdir()
    shutil.copy(stored / "measured-errors.json", kept)
    again, plan = stages_with_work(streamq.plan, stored / "source", bpw=6)
    assert "measuring errors" in fresh - again
    assert plan.fingerprint == "9f449ff61d008dee"


@pytest.mark.parametrize(
    "name", ["mlx", "store.zarr", "imatrix-job.gguf", "search-writing", "size"]
)
def test_a_job_that_was_killed_in_writing_continues(name, stored):
    result, _ = resume_killed_job(stored, name)
    assert result.pieces_resumed > 0
    assert_as_unbroken(result, name)
    assert streamq.verify(result.output).ok


def test_a_killed_estimate_keeps_its_finished_layer(stored):
    (layer,) = stored.glob("991e5a5/search-estimating/.streamq-work/*/estimate/*.bin")
    written, found = layer.stat().st_mtime_ns, []

    def look(stage):
        if stage == "writing" and not found and layer.with_stem("1").exists():
            found.extend([layer.stat().st_mtime_ns, layer.with_stem("1").exists()])

    result, _ = resume_killed_job(stored, "search-estimating", look)
    assert found == [written, True]
    assert_as_unbroken(result, "search-estimating")


def test_a_killed_search_for_peaks_measures_only_the_rest(stored, monkeypatch):
    result, stages = resume_killed_job(stored, "peaks")
    monkeypatch.setattr("streamq.planning.updates.offered", lambda *_: ())  # The same job, anew.
    (stored / "991e5a5/peaks").rename(stored / "resumed")
    _, fresh = resume_killed_job(stored, "peaks")
    (done, total), (_, whole) = stages["measuring"], fresh["measuring"]
    assert 0 < total - done < whole
    assert raw_tensors(stored / "resumed") == raw_tensors(stored / "991e5a5/peaks")
    assert_as_unbroken(result, "peaks")


@pytest.mark.parametrize("name", ["finished", "searched"])
def test_a_finished_output_is_updated_with_no_encoding(name, stored):
    output, source = stored / name, stored / "source"
    weights = contents(output)["model.safetensors"]
    edit_json(source / "tokenizer_config.json", lambda config: config.update(chat_template="new"))
    result = streamq.quantize(source, output, update=True, **OPTIONS)
    assert result.pieces_resumed == result.pieces and not result.already_finished
    assert contents(output)["model.safetensors"] == weights
    assert b"new" in contents(output)["tokenizer_config.json"]
    assert streamq.verify(output, source=source).ok


def test_a_release_opens_and_takes_more_outputs(stored):
    output, source = stored / "release", stored / "source"
    assert streamq.verify(output, source=source).ok and status(output).state == "finished"
    result = streamq.release(source, output, make="mlx-8", group_size=32, no_eval=True)
    assert [(each.state, bool(each.kl_divergence)) for each in result.outputs] == [
        ("made", False),
        ("kept", True),
    ]
    assert "MLX-8bit" in (output / "source-MLX-3bit/README.md").read_text()
