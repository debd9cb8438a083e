"""Jobs with --method tune: what they gain, what they refuse, and how they resume."""

import json
import re
import shutil
import sys
from functools import partial

import numpy as np
import psutil
import pytest
import tiny_moe_models
from compressed_oracle import TOKENS, block_of, decoded, distance, logits
from generate_checkpoint import generate
from oracles import load_in_torch, mlx_logits, relative_error, torch, torch_logits
from peak_memory import measure
from support import commands
from support.files import contents, edit_tensors, flip_bit, looks_finished
from support.interrupting import interrupt
from support.plans import plan_of
from support.recipes import published, recipe_file

import streamq
from streamq.methods.tune import descent, matrices
from streamq.methods.tune import model as tuning_model
from streamq.sizes import MiB

WORDS = np.random.default_rng(0).integers(3, 100, 256)
MX = {
    "quant_method": "auto-round",
    "bits": 4,
    "act_bits": 4,
    "data_type": "mx_fp",
    "group_size": 32,
    "iters": 3,
    "enable_quanted_input": False,
}
UNDER_THE_SMALLEST_CAP = """
import pathlib, re, sys, streamq
source, text, folder = map(pathlib.Path, sys.argv[1:])
options = {"text": text, "iters": 2, "workers": 1}
try:
    streamq.plan(source, memory="300MiB", **options)
except streamq.InputError as refusal:
    cap = re.search("smallest cap .* --memory (.*)MiB", str(refusal))[1]
streamq.quantize(source, folder / "out", memory=f"{cap}MiB", **options)
(folder / "cap").write_text(cap)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning") / "model"
    return generate(folder, experts=4, num_experts_per_tok=4)


@pytest.fixture(scope="module")
def text(source):
    path = source.with_name("text.txt")
    path.write_text(" ".join(f"w{number}" for number in WORDS))
    return path


@pytest.fixture(scope="module")
def quick(text):
    return {"text": text, "iters": 3, "tokens": 64, "workers": 1}


@pytest.fixture(scope="module")
def unbroken(source, quick):
    streamq.quantize(source, source.with_name("unbroken"), **quick)
    return source.with_name("unbroken")


@pytest.fixture
def descents(monkeypatch):
    """One for each layer's attention, and one for each expert: five in a layer."""
    calls = []
    monkeypatch.setattr(matrices, "descend", lambda *a: calls.append(descent.descend(*a)))
    return calls


def stop_tuning(source, output, share, **options):
    def stop(stage, done, total):
        if stage == "tuning" and done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(source, output, progress=stop, **options)
    assert not looks_finished(output)


def test_mlx_computes_nearer_the_source(source, text, tmp_path):
    result = streamq.quantize(source, tmp_path / "tuned", text=text, iters=20, workers=1)
    assert result.method == "tune"
    assert any("are not tuned, and get" in note and "embed" in note for note in result.notes)
    streamq.quantize(source, tmp_path / "start", text=text, iters=1, workers=1)
    tokens = WORDS[None, :32]
    expected = torch_logits(load_in_torch(source), tokens)
    tuned, start = (mlx_logits(tmp_path / name, tokens) for name in ("tuned", "start"))
    assert relative_error(tuned, expected) < 0.95 * relative_error(start, expected)


def test_compressed_tensors_reads_tuned_zero_points(source, quick, tmp_path, small_pieces):
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{token}" for token in TOKENS[0]))
    options = {"to": "compressed-tensors", "recipe": "W4A16_ASYM", "group_size": 64}
    streamq.quantize(source, tmp_path / "rtn", method="rtn", **options)
    streamq.quantize(source, tmp_path / "tuned", **options, **quick | {"text": text, "iters": 15})
    tuned, rtn = (logits(decoded(tmp_path / name)) for name in ("tuned", "rtn"))
    assert distance(tuned, logits(source)) < 0.8 * distance(rtn, logits(source))
    assert streamq.verify(tmp_path / "tuned", source=source).ok


@pytest.mark.parametrize("case", ["gemma sharing keys", "deepseek"])
def test_unusual_layers_resume_to_the_same_bytes(case, source, quick, tmp_path):
    folder = tiny_moe_models.saved(tmp_path / "model", source, case, torch.bfloat16)[1]
    options = quick | {"iters": 1}
    streamq.quantize(folder, tmp_path / "unbroken", **options)
    stop_tuning(folder, tmp_path / "out", 0.9, **options)
    streamq.quantize(folder, tmp_path / "out", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.slow
def test_the_published_recipe_survives_a_kill(source, text, tmp_path):
    recipe, output = published("autoround-mx.txt"), tmp_path / "out"
    options = {"recipe": recipe, "text": text, "tokens": 64, "workers": 1}
    flags = [each for key, value in options.items() for each in (f"--{key}", value)]
    process = commands.start("quantize", source, output, *flags)
    commands.wait_until(lambda: list(output.rglob("layer-0")) or process.poll() is not None, 180)
    process.kill()
    process.communicate()
    assert not looks_finished(output)
    streamq.quantize(source, output, **options)
    streamq.quantize(source, tmp_path / "unbroken", **options)
    assert contents(output) == contents(tmp_path / "unbroken")
    assert (block_of(output)["iters"], block_of(output)["enable_quanted_input"]) == (50, False)


def test_a_recipe_tunes_only_with_text(source, text, tmp_path):
    options = {"recipe": recipe_file(tmp_path, MX)}
    plain = streamq.quantize(source, tmp_path / "plain", method="rtn", **options)
    assert any("does not tune" in each and "--text" in each for each in plain.warnings)
    assert block_of(tmp_path / "plain")["iters"] == 0
    assert b"quantized_inputs" not in contents(tmp_path / "plain")["model.safetensors"]

    weights = []
    for name, quanted in (("source inputs", False), ("quantized inputs", True)):
        options = {"recipe": recipe_file(tmp_path, MX | {"enable_quanted_input": quanted})}
        result = streamq.quantize(source, tmp_path / name, text=text, tokens=64, **options)
        assert not any("iters" in each for each in (*result.warnings, *result.notes))
        assert block_of(tmp_path / name)["iters"] == 3
        weights.append(contents(tmp_path / name)["model.safetensors"][-20_000:])
    assert weights[0] != weights[1]


def test_finished_layers_are_not_tuned_again(source, quick, unbroken, any_output, descents):
    stop_tuning(source, any_output, 0.6, **quick)
    descents.clear()
    streamq.quantize(source, any_output, **quick)
    assert len(descents) == 5
    if any_output.suffix:
        streamq.export(any_output, any_output := any_output.with_name("exported"))
    assert contents(any_output)["model.safetensors"] == contents(unbroken)["model.safetensors"]


def test_two_tuning_results_are_never_mixed(source, quick, tmp_path, monkeypatch, descents):
    """Another machine may round otherwise, as a changed rate does here."""
    output = tmp_path / "out"
    interrupt(source, output, 0.7, **quick)
    (record,) = output.rglob("layer-0")
    file = next(iter(json.loads(record.read_text().partition(" ")[2])["pieces"].values()))[0]
    flip_bit(record.with_name(file), 5)
    monkeypatch.setattr(descent, "_REACH", 0.1)
    descents.clear()
    streamq.quantize(source, output, **quick)
    assert len(descents) == 10
    streamq.quantize(source, tmp_path / "unbroken", **quick)
    assert contents(output) == contents(tmp_path / "unbroken")


def test_a_job_does_not_go_on_with_other_inputs(source, quick, tmp_path):
    model, output = shutil.copytree(source, tmp_path / "model"), tmp_path / "out"
    stop_tuning(model, output, 0, **quick)
    (tmp_path / "other.txt").write_text("w5 w6 " * 100)
    for change, cause in (
        ({"iters": 4}, "--iters was 3, and is now 4"),
        ({"text": tmp_path / "other.txt"}, "the text to tune on changed"),
    ):
        with pytest.raises(streamq.InputError, match=cause):
            streamq.quantize(model, output, **quick | change)
    edit_tensors(model, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].fill(2))
    with pytest.raises(streamq.InputError, match=r"input_layernorm\.weight holds other values"):
        streamq.quantize(model, output, **quick)


def test_repair_never_puts_untuned_bytes_in(source, unbroken, tmp_path):
    output = shutil.copytree(unbroken, tmp_path / "out")
    assert streamq.verify(output, source=source).ok
    file = output / "model.safetensors"
    size = int.from_bytes(file.read_bytes()[:8], "little")
    header = json.loads(file.read_bytes()[8 : 8 + size])

    def damage(name):
        flip_bit(file, 8 * (8 + size + header[name]["data_offsets"][0]))

    damage("model.embed_tokens.weight")
    (output / "config.json").unlink()
    assert streamq.verify(output, source=source, repair=True).ok
    damage("model.layers.1.mlp.switch_mlp.up_proj.weight")
    assert "cannot make tuned weights again" in streamq.verify(output).damaged[0].problem
    for lost in ("nothing", "streamq-manifest.json"):
        (output / lost).unlink(missing_ok=True)
        before = contents(output)
        with pytest.raises(streamq.StreamqError, match=r"were tuned.*--restart"):
            streamq.verify(output, source=source, repair=True)
        assert contents(output) == before


def test_a_nan_is_found_before_any_tuning(source, quick, tmp_path, descents):
    model = shutil.copytree(source, tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"].fill(np.nan))
    with pytest.raises(streamq.InputError, match=r"lm_head\.weight holds nan"):
        streamq.quantize(model, tmp_path / "out", **quick)
    assert not descents


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"text": None}, "are for --method gptq and --method tune"),
        ({"method": "rtn"}, "are for --method gptq and --method tune"),
        ({"text": "absent.txt"}, "no such file"),
        ({"iters": 0}, "--iters 0 is not a whole number"),
        ({"to": "compressed-tensors", "recipe": "FP8_DYNAMIC"}, "Choose such a codec"),
        ({"bits": 16, "rule": "lm_head=affine-4-g64"}, "gives none of them"),
        ({"memory": "300MiB"}, "The smallest cap"),
    ],
)
def test_refusals_name_the_cure(changes, cure, source, quick, tmp_path):
    with pytest.raises(streamq.InputError, match=re.escape(cure)):
        streamq.quantize(source, tmp_path / "out", **quick | changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_smallest_cap_that_is_named_is_kept(text, tmp_path):
    """Tuning all of the layer's experts at once would take 530 MiB more."""
    sizes = {"layers": 1, "experts": 16, "hidden": 1024, "width": 512}
    source = generate(tmp_path / "model", **sizes, num_experts_per_tok=2)
    command = [sys.executable, "-c", UNDER_THE_SMALLEST_CAP, source, text, tmp_path]
    peak = measure(command, {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}).peak_bytes
    assert peak <= int((tmp_path / "cap").read_text()) * MiB


def test_a_gpu_s_libraries_count_against_the_cap(source, quick, monkeypatch):
    """On an H100 they took 583 MiB of the host's memory."""
    peaks = []
    for kind in ("cpu", "cuda"):
        monkeypatch.setattr(tuning_model, "best_device", partial(torch.device, kind))
        peaks.append(streamq.plan(source, memory="64GiB", **quick).memory_bytes)
    assert peaks[1] - peaks[0] > 600 * MiB


def test_a_cap_with_no_room_for_the_gpu_tunes_on_the_cpu(source, quick, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_model, "best_device", partial(torch.device, "cuda"))
    cap = psutil.Process().memory_info().rss + 900 * MiB
    result = streamq.quantize(source, tmp_path / "out", memory=cap, **quick)
    assert result.method == "tune"
    [enough] = re.findall(r"To use the GPU, give --memory (\d+MiB)", " ".join(result.warnings))
    assert "GPU" in " ".join(streamq.plan(source, memory=cap, **quick).warnings)
    assert "GPU" not in " ".join(streamq.plan(source, memory=enough, **quick).warnings)


def test_a_budget_s_mix_is_tuned_within_its_size(source, quick, tmp_path):
    options = {"size": 300_000, "group_size": 64, "rule": "experts=affine-4-g64"}
    assert streamq.quantize(source, tmp_path / "out", **options, **quick).method == "tune"
    assert 0.9 * options["size"] < sum(map(len, contents(tmp_path / "out").values())) <= 300_000


def test_a_manifest_without_its_recipe_s_iters_is_not_tuned_by_guess(source, text, tmp_path):
    streamq.quantize(source, tmp_path / "out", recipe=recipe_file(tmp_path, MX))
    with pytest.raises(streamq.InputError, match="Give the recipe itself"):
        streamq.plan(source, recipe=tmp_path / "out/streamq-manifest.json", text=text)


def test_axquant_s_manifest_says_what_was_not_tuned(source, quick):
    options = {key: value for key, value in quick.items() if key != "workers"}
    files = plan_of(source, emit="axquant", **options).files.generated
    records = json.loads(files["axquant_quantizer_execution.json"])["records"]
    untuned = {record["module_path"] for record in records if record["note"] != "streamq, tune"}
    assert untuned == {"lm_head", "model.embed_tokens"}
