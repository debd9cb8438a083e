"""AutoRound checkpoints, in transformers with auto-round installed."""

import os
import types

import pytest

pytest.importorskip("auto_round")

import server_families
import transformers
from compressed_oracle import TOKENS, auto_round_logits, block_of, decoded, distance, logits, tiny
from generate_checkpoint import write_tokenizer
from support.recipes import codecs_of, published, recipe_file

import streamq

MOE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
MX = {"bits": 8, "act_bits": 8, "data_type": "mx_fp", "group_size": 32, "sym": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By name. They share one process of auto-round, which is slow to start."""
    folder = tmp_path_factory.mktemp("auto-round")
    moe = tiny(folder / "moe", "qwen3_moe", **MOE)
    jobs = {
        "mixture": (moe, {"rule": ["experts=MXFP4", "layers.0.mlp.experts=copy", "lm_head=MXFP8"]}),
        "tied": (tiny(folder / "llama", "llama", tie_word_embeddings=True), {"recipe": "MXFP4"}),
        "weights only": (moe, {"recipe": "MXFP8A16"}),
        **{
            n: (server_families.saved(folder / f"source-{n}", n), {}) for n in server_families.CASES
        },
    }
    jobs["tower"] = jobs["nested"][0], {"rule": "vision_tower.*layers=MXFP8"}
    if os.environ.get("STREAMQ_TEST_RECIPES"):
        jobs["published"] = moe, {"recipe": published("autoround-mx.txt"), "method": "rtn"}
        write_tokenizer(moe, 128)
        (text := folder / "text.txt").write_text(" ".join(f"w{token}" for token in TOKENS[0]))
        jobs["tuned"] = moe, {"recipe": published("autoround-mx.txt"), "text": text}
    found = {}
    for name, (source, options) in jobs.items():
        output = folder / f"out-{name}"
        result = streamq.quantize(source, output, to="auto-round", **options)
        found[name] = types.SimpleNamespace(source=source, output=output, result=result)
    outputs = [run.output for run in found.values()]
    for run, own in zip(found.values(), auto_round_logits(outputs), strict=True):
        run.logits = own
    return found


def assert_runs(run, expected, of_weights, of_activations):
    assert not isinstance(run.logits, str), run.logits
    as_loaded, weights_only = run.logits
    assert distance(weights_only, expected) < of_weights
    assert 0 < distance(as_loaded, weights_only) < of_activations


@pytest.mark.parametrize("name", ["mixture", "tied"])
def test_outputs_run(name, runs):
    assert not runs[name].result.warnings
    assert_runs(runs[name], logits(decoded(runs[name].output)), 0.02, 0.4)


@pytest.mark.parametrize("name", server_families.CASES)
def test_each_family_and_spelling_stays_near_the_source(name, runs):
    """Experts may get other names or shapes, which transformers alone would not load."""
    warnings = runs[name].result.warnings
    suits_one = name in ("gpt_oss", "deepseek_v4")
    assert ["give --runtime vllm" in each for each in warnings] == [True] * suits_one
    assert_runs(runs[name], logits(runs[name].source), 0.2, 0.4)


def test_the_warning_about_activations_is_deserved(runs):
    assert "auto-round 0.16.1 has no backend" in runs["weights only"].result.warnings[0]
    assert "No compatible backend" in runs["weights only"].logits


def test_the_warning_about_towers_is_deserved(runs):
    assert "can miss the layers of a tower" in runs["tower"].result.warnings[0]
    assert "weight_scale" in runs["tower"].logits


def test_the_published_recipe_runs_on_a_tiny_moe(runs):
    published("autoround-mx.txt")
    run = runs["published"]
    assert block_of(run.output)["iters"] == 0
    assert any("iters: 0" in note for note in run.result.notes)
    assert_runs(run, logits(decoded(run.output)), 0.02, 0.2)


def test_the_published_recipe_runs_tuned(runs):
    published("autoround-mx.txt")
    run, expected = runs["tuned"], logits(runs["tuned"].source)
    assert block_of(run.output)["iters"] == 50
    assert_runs(run, logits(decoded(run.output)), 0.02, 0.2)
    assert distance(run.logits[1], expected) < 0.8 * distance(runs["published"].logits[1], expected)


@pytest.mark.parametrize(
    "extra",
    [
        {"down_proj": 4, r"layers\.1\.": 16, "model.layers.1.self_attn.o_proj": 4},
        {r"layers\.1\.": 16, "down_proj": 4, "lm_head": 4},
        {"model.layers.1.mlp": 4, "model.layers.1.mlp.d": 16, "model.layers.10.self_attn": 16},
        {"model.layers.0.mlp.down_proj": None, "mlp": 4, "layers.2.mlp": 16, "o_proj": None},
        {"o_proj|lm_head": 4, "layers.3.mlp.down": 4},
    ],
)
def test_precedence_is_auto_rounds(extra, tmp_path):
    from auto_round.inference.convert_model import get_layer_config

    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 11}
    source = tiny(tmp_path / "source", "llama", **sizes)
    entries = {key: {"bits": n, "act_bits": n} if n else {} for key, n in extra.items()}
    blocks = {"block_name_to_quantize": "model.layers.0,model.layers.1"}
    config = MX | blocks | {"quant_method": "auto-round", "extra_config": entries}
    ours = codecs_of(source, recipe=recipe_file(tmp_path, config))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    theirs = get_layer_config(model, types.SimpleNamespace(**config))
    assert {name: codec for name, codec in ours.items() if codec != "copy"} == {
        name: f"ar-mxfp{scheme.bits}-a{scheme.act_bits}"
        for name, scheme in theirs.items()
        if name in ours and scheme.bits < 16
    }
