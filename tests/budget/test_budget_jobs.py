"""--size and --bpw, from the options to the files."""

import itertools
import re
import shutil
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from generate_checkpoint import generate
from peak_memory import measure
from support.commands import COMMAND
from support.files import contents, edit_tensors, flip_bit, manifest_of, raw_tensors
from support.gguf_sources import gguf_ready
from support.interrupting import interrupt
from support.plans import settings_of
from support.quantized_sources import deepseek_v4, requantized
from support.recipes import codecs_of, recipe_file

import streamq
from streamq import api
from streamq.budget import menus, samples
from streamq.budget.units import Units
from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.cli.main import main
from streamq.codecs.ggml import GGML_CODECS
from streamq.models.weights import read_stored
from streamq.planning.decisions import read_model
from streamq.planning.rounding import Importance, key_of
from streamq.sizes import MiB

# Few kernels to compile.
QUICK = {"group_size": 64, "method": "rtn"}
V = "model.layers.1.self_attn.v_proj"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "streamq" / "budgets"


def size_of(folder):
    return sum(map(len, contents(folder).values()))


def recipe_of(source, **options):
    return api.recipe(source, revision=None, strict=False, **options).toml


def forbid_measuring(monkeypatch):
    monkeypatch.setattr(samples.MeasureStack, "__call__", lambda _: pytest.fail("it measured"))


@pytest.mark.parametrize("to", ["mlx", "jang"])
@pytest.mark.parametrize("size", [480_000, 700_000])
def test_the_whole_folder_fits_the_size(shared_model, tmp_path, to, size):
    streamq.quantize(shared_model, tmp_path / "out", to=to, size=size, shard_size="200KB", **QUICK)
    assert 0.99 * size <= size_of(tmp_path / "out") <= size


@pytest.mark.quick
@pytest.mark.parametrize("bpw", [2.9, "3.7", 5, 7.25])
def test_bits_per_weight_are_met(shared_model, bpw):
    found = streamq.plan(shared_model, bpw=bpw, strict=True, **QUICK).bits_per_weight
    assert 0.99 * float(bpw) <= found <= float(bpw)


def test_gguf_fits_with_its_manifest(tmp_path, monkeypatch):
    monkeypatch.setitem(menus._MENUS, "gguf", [GGML_CODECS["Q4_0"], GGML_CODECS["Q8_0"]])
    source, size = gguf_ready(tmp_path / "source", layers=8), 5_000_000
    streamq.quantize(source, tmp_path / "out" / "a.gguf", size=size, method="rtn")
    assert 0.99 * size <= size_of(tmp_path / "out") <= size


@pytest.mark.quick
@pytest.mark.parametrize(("option", "step"), [("size", 1), ("bpw", 0.001)])
def test_a_refusal_names_the_smallest_budget(shared_model, monkeypatch, option, step):
    def smallest(budget):
        with monkeypatch.context() as patch, pytest.raises(streamq.InputError) as refusal:
            forbid_measuring(patch)
            streamq.plan(shared_model, **{option: budget}, **QUICK)
        return re.search(rf"can be met is --{option} (\d+(\.\d+)?)", str(refusal.value))[1]

    named = smallest(1)
    assert streamq.plan(shared_model, **{option: named}, **QUICK).bits_per_weight < 2.8
    assert smallest(f"{float(named) - step:.3f}") == named


def test_a_budget_larger_than_the_model_says_so(shared_model):
    found = streamq.plan(shared_model, size="1GB", **QUICK)
    assert found.quantized_share == 0
    assert "The rest buys no step" in found.notes[0]


def test_a_plan_predicts_the_loss_at_nearby_sizes(shared_model, monkeypatch):
    found = streamq.plan(shared_model, bpw=3.2, **QUICK)
    sizes, bits, losses = zip(*map(astuple, found.nearby_sizes), strict=True)
    assert list(sizes) == sorted(set(sizes)) and list(losses) == sorted(set(losses), reverse=True)
    assert losses[sizes.index(found.output_bytes)] == 1
    assert losses[0] > 1.5 and losses[-1] < 0.5
    forbid_measuring(monkeypatch)
    smallest = streamq.plan(shared_model, bpw=f"{bits[0]:.4f}", **QUICK)
    assert smallest.output_bytes == pytest.approx(sizes[0], rel=0.02)
    assert not streamq.plan(shared_model, size="1GB", **QUICK).nearby_sizes
    assert not streamq.plan(shared_model).nearby_sizes


def test_the_printed_recipe_gives_the_same_tensors(shared_model, tmp_path):
    budget = {"bpw": 4, "group_size": 64, "method": "search"}
    streamq.quantize(shared_model, tmp_path / "first", **budget)
    recipe = recipe_file(tmp_path, recipe_of(shared_model, **budget))
    streamq.quantize(shared_model, tmp_path / "second", recipe=recipe, method="search")
    assert raw_tensors(tmp_path / "first") == raw_tensors(tmp_path / "second")


def test_importance_is_estimated_once_and_a_resumed_job_agrees(shared_model, tmp_path):
    budget, starts = {"bpw": 4, "group_size": 64, "method": "search"}, []

    def note(stage, done, _):
        starts.extend([stage] * (done == 0))

    def estimates():
        return [stage for stage, _ in itertools.groupby(starts)].count("estimating importance")

    done = interrupt(shared_model, tmp_path / "resumed", **budget)
    assert streamq.quantize(shared_model, tmp_path / "resumed", **budget).pieces_resumed == done
    shutil.rmtree(tmp_path / "cache")
    streamq.quantize(shared_model, tmp_path / "whole", progress=note, **budget)
    assert "measuring errors" in starts and estimates() == 1
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_the_peak_stays_under_the_smallest_cap(tmp_path):
    shape = {"family": "llama", "hidden": 1024, "vocabulary": 100_000, "dtype": "F32", "layers": 1}
    source = generate(tmp_path / "model", headers_only=True, tie_word_embeddings=True, **shape)
    with pytest.raises(streamq.InputError) as refusal:
        streamq.plan(source, memory="10MiB", bpw=4, group_size=64, method="search")
    cap = int(re.search(r"--memory (\d+)MiB", str(refusal.value))[1])
    options = f"--bpw 4 --group-size 64 --method search --memory {cap}MiB --workers 16".split()
    cold = {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    peak = measure([*COMMAND, "quantize", source, tmp_path / "out", *options], cold).peak_bytes
    print(f"{peak / MiB:.0f} of {cap} MiB")
    assert peak <= cap * MiB
    shutil.rmtree(tmp_path)


def test_a_job_resumes_elsewhere_without_the_cache_and_is_repaired(model, tmp_path, cache):
    whole, output, budget = tmp_path / "whole", tmp_path / "out", {"size": "600KB", **QUICK}
    streamq.quantize(model, whole, **budget)
    done = interrupt(model, output, **budget)
    shutil.rmtree(cache)
    moved = shutil.move(model, tmp_path / "moved")
    assert streamq.quantize(moved, output, workers=3, **budget).pieces_resumed == done
    flip_bit(output / "model.safetensors", 8 * 400_000)
    streamq.verify(output, source=moved, repair=True)
    assert contents(output) == contents(whole)


def test_measurements_serve_until_the_source_or_method_changes(model, cache, monkeypatch):
    first = recipe_of(model, bpw=4, **QUICK)
    with monkeypatch.context() as patch:
        forbid_measuring(patch)
        assert recipe_of(model, bpw=4, **QUICK) == first != recipe_of(model, bpw=5, **QUICK)
    [file] = cache.iterdir()
    file.write_text(file.read_text().replace(":0.0", ":0.9"))
    assert recipe_of(model, bpw=4, **QUICK) == first

    recipe_of(model, bpw=4, group_size=64, method="search")
    assert len(list(cache.iterdir())) == 2
    assert codecs_of(model, bpw=4, **QUICK)[V] != "affine-2-g64"
    edit_tensors(model, lambda tensors: tensors[f"{V}.weight"].fill(0))
    assert codecs_of(model, bpw=4, **QUICK)[V] == "affine-2-g64"


def test_a_cache_that_cannot_be_written_costs_only_time(shared_model, tmp_path):
    (tmp_path / "cache").touch()
    assert streamq.plan(shared_model, bpw=4, **QUICK).bits_per_weight <= 4


def test_rules_stay_fixed_and_a_default_gives_way(shared_model, tmp_path):
    recipe = recipe_file(tmp_path, 'default = 8\n[[rule]]\nrole = "head"\ncodec = "affine-2-g64"')
    options = {"bpw": 4, "recipe": recipe, "rule": "role:embedding=copy", **QUICK}
    codecs = codecs_of(shared_model, **options)
    assert (codecs["lm_head"], codecs["model.embed_tokens"]) == ("affine-2-g64", "copy")
    assert codecs["model.layers.0.mlp.gate"] == "copy"
    assert 3.96 <= streamq.plan(shared_model, **options).bits_per_weight <= 4


def test_attention_gets_more_bits_than_experts(shared_model):
    codecs = codecs_of(shared_model, bpw=4, **QUICK)
    assert codecs[V] > codecs["model.layers.1.mlp.switch_mlp.gate_proj"]


@pytest.mark.parametrize("bpw", [6, 9, 12, 15])
def test_transformers_gets_only_mixes_that_it_loads(shared_model, bpw):
    options = {"to": "compressed-tensors", "bpw": bpw, **QUICK}
    assert streamq.plan(shared_model, strict=True, **options).bits_per_weight <= bpw
    codecs = codecs_of(shared_model, **options)
    assert len({codec for name, codec in codecs.items() if ".experts." in name}) == 1
    assert codecs["lm_head"] == "copy"


def test_a_fused_group_follows_a_rule_for_one_member(shared_model):
    codecs = codecs_of(shared_model, to="auto-round", bpw=9, rule="q_proj=mxfp4", method="rtn")
    assert codecs[V] == "ar-mxfp4-a4"


def test_a_quantized_source_keeps_its_codes_where_they_fit(tmp_path):
    source = generate(tmp_path / "source", experts=3)
    requantized(source, deepseek_v4, lambda name: ".experts." in name)
    codecs = codecs_of(source, bpw=8, **QUICK)
    assert {codec for name, codec in codecs.items() if "switch_mlp" in name} == {"mxfp4"}


def test_a_damaged_sample_is_named(model):
    edit_tensors(model, lambda tensors: tensors[f"{V}.weight"].fill(np.nan))
    with pytest.raises(streamq.InputError, match=rf"{V}.weight holds nan"):
        streamq.plan(model, bpw=4, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1GB", "bpw": 4}, "two ways"),
        ({"size": "big"}, "not a size"),
        *(({"bpw": bad}, "not a number") for bad in (0, -3, "nan", "3,7", "1e9", True)),
        ({"bpw": 4, "bits": 4}, "--bpw and --bits"),
        ({"size": "1GB", "recipe": "mixed_3_6"}, "--size and mixed_3_6"),
        ({"bpw": 4, "to": "gguf", "pure": True}, "--bpw and --pure"),
        ({"bpw": 4, "to": "bf16"}, "quantizes nothing"),
        ({"bpw": 4, "group_size": 48}, "--group-size 48"),
        ({"bpw": 9, "to": "auto-round", "group_size": 64}, "--group-size 64"),
        ({"bpw": 4, "rule": "*=4"}, "nothing to decide"),
    ],
)
def test_bad_budgets_are_refused_before_anything_is_written(
    shared_model, tmp_path, options, message
):
    with pytest.raises(streamq.InputError, match=message):
        streamq.quantize(shared_model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command_takes_a_budget(shared_model, tmp_path, monkeypatch):
    monkeypatch.setattr(main, "callback", None)  # It tunes the whole process.
    options = ["--bpw", "3.7", "--group-size", "64", "--method", "rtn"]
    for command in (["quantize", str(tmp_path / "out")], ["plan"], ["recipe"]):
        ending = CliRunner().invoke(main, [command[0], str(shared_model), *command[1:], *options])
        assert ending.exit_code == 0, ending.output
        assert ("predicted loss" in ending.output) == (command == ["plan"])
    assert {"affine-3-g64", "affine-4-g64"} <= manifest_of(tmp_path / "out")["codecs"].keys()


def test_samples_are_rows_from_all_over_the_experts_with_their_importance(tmp_path):
    source = generate(tmp_path / "source", experts=40, fused=True)
    settings = settings_of()
    model = read_model(read_checkpoint(find_source(source)), settings)
    stacks = [stack for unit in Units(settings, model, None).free for stack in unit.stacks]
    stack = next(stack for stack in stacks if stack.first.role == "expert_up")
    entries = {key_of(weight): ("up", weight.expert) for weight in stack.first.weights}
    importance = Importance(SimpleNamespace(row=lambda _, matrix: matrix), entries)
    folder, drawn = model.checkpoint.source.folder, samples.draw(stack, importance)
    experts = [sample.importance for sample in drawn]
    assert len(set(experts)) >= 12
    assert min(experts) < 3 and max(experts) > 36
    for cuts, expert in drawn:
        rows = {
            row.tobytes()
            for row in read_stored(folder, stack.first.weights[expert]).reshape(64, -1)
        }
        for cut in cuts:
            found = cut.values([folder.read(span) for span in cut.spans()]).reshape(16, -1)
            assert {row.tobytes() for row in found} <= rows


def test_a_new_budget_replaces_that_of_a_manifest(shared_model, tmp_path):
    streamq.quantize(shared_model, tmp_path / "out", bpw=5, **QUICK)
    assert "chosen for the budget" in {
        t["reason"] for t in manifest_of(tmp_path / "out")["tensors"]
    }
    again = codecs_of(shared_model, recipe=tmp_path / "out/streamq-manifest.json", bpw=3.5, **QUICK)
    assert again == codecs_of(shared_model, bpw=3.5, **QUICK)


def test_vectors_that_share_a_role_with_matrices_are_no_fallbacks(tmp_path):
    def add(tensors):
        tensors["extra.small"] = np.ones((16, 64), np.float32)
        tensors["extra.vector"] = np.ones(64, np.float32)
        tensors["extra.large"] = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32)

    source = generate(tmp_path / "source", experts=3)
    edit_tensors(source, add)
    assert not streamq.plan(source, to="safetensors", bpw=3.2, strict=True, **QUICK).fallbacks


def test_a_taken_output_is_refused_before_measuring(shared_model, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine.txt").touch()
    forbid_measuring(monkeypatch)
    with pytest.raises(streamq.InputError, match=r"mine\.txt"):
        streamq.quantize(shared_model, tmp_path / "out", bpw=5, **QUICK)


def test_a_job_that_began_with_plain_rounding_keeps_it(shared_model, tmp_path):
    streamq.quantize(shared_model, tmp_path / "out", bpw=5, **QUICK)
    again = streamq.quantize(shared_model, tmp_path / "out", bpw=5, group_size=64)
    assert (again.already_finished, again.method) == (True, "rtn")
