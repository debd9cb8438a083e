"""Applying recipes: precedence, reports, and repeating a run."""

import json
import shutil

import pytest
from generate_checkpoint import generate
from hypothesis import given, settings
from hypothesis import strategies as st
from support import quantized_sources
from support.commands import run, run_json
from support.files import contents, flip_bit, looks_finished
from support.interrupting import interrupt
from support.recipes import axquant, codecs_of, recipe_file

import streamq
from streamq import api
from streamq.models.roles import Role

Q0, Q1 = (f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1))
DOWN0, DOWN1 = (f"model.layers.{layer}.mlp.switch_mlp.down_proj" for layer in (0, 1))
TOML = """
default = "affine-5-g32"

[[rule]]
role = ["attention_q", "expert_down"]
codec = 8

[[rule]]
name = "down_proj"
layers = 1
codec = "MXFP4"
"""


def test_later_wins_and_explain_says_so(shared_model, tmp_path):
    options = {
        "recipe": ["mixed_2_6", recipe_file(tmp_path, TOML.replace("default =", "# default ="))],
        "rule": ["q_proj=3", f"{Q1}=copy"],
    }
    codecs = codecs_of(shared_model, **options)
    assert [codecs[name] for name in (Q0, Q1, DOWN0, DOWN1, "model.embed_tokens")] == [
        *("affine-3-g64", "copy", "affine-8-g64", "mxfp4", "affine-2-g64")
    ]
    [found] = streamq.plan(
        shared_model, explain="layers.1.mlp.experts.3.down_proj", **options
    ).explanations
    assert found.sources == ["model.layers.1.mlp.experts.{0-11}.down_proj.weight"]
    assert [rule.codec for rule in found.rules] == ["mxfp4", "affine-8-g64", "affine-6-g64"]
    assert found.reason == "rule 2 of the recipe (name down_proj, layers 1)"


@pytest.mark.parametrize(
    ("options", "rest"),
    [({}, "affine-5-g32"), ({"bits": 3}, "affine-3-g64"), ({"group_size": 64}, "affine-5-g64")],
)
def test_bits_and_group_size_change_only_the_default(options, rest, shared_model, tmp_path):
    codecs = codecs_of(shared_model, recipe=recipe_file(tmp_path, TOML), **options)
    assert (codecs["lm_head"], codecs[Q0], codecs["model.norm"]) == (rest, "affine-8-g64", "copy")


def test_a_recipe_for_separate_experts_fits_fused_ones(tmp_path):
    source = generate(tmp_path / "fused", experts=3, fused=True, headers_only=True)
    codecs = codecs_of(source, rule="layers.0.mlp.experts.{0-2}.up_proj=8")
    assert [name for name, codec in codecs.items() if codec == "affine-8-g64"] == [
        DOWN0.replace("down", "up")
    ]


def test_the_experts_of_a_stack_need_one_codec(shared_model, tmp_path):
    with pytest.raises(
        streamq.InputError, match=f"{DOWN0}.*expert 10 gets affine-8.*expert 0 gets affine-4"
    ):
        streamq.quantize(shared_model, tmp_path / "out", rule="experts.10.down_proj=8")
    assert not looks_finished(tmp_path / "out")
    assert (
        codecs_of(shared_model, rule=["experts.10.down_proj=8", "down_proj=6"])[DOWN0]
        == "affine-6-g64"
    )
    apart = codecs_of(shared_model, to="safetensors", rule="experts.10.down_proj=8")
    assert sum(codec == "affine-8-g64" for codec in apart.values()) == 2


def test_idle_rules_are_reported_with_the_nearest_name(shared_model, tmp_path):
    idle = '[[rule]]\nname = "self_atn.k_proj"\ncodec = 8\n[[rule]]\nrole = "mixer_in"\ncodec = 8'
    path = recipe_file(tmp_path, TOML + idle)
    plan = streamq.plan(shared_model, recipe=path)
    assert [(rule.rule, rule.nearest) for rule in plan.unmatched_rules] == [
        ("role mixer_in", None),
        ("self_atn.k_proj", "model.layers.0.self_attn.k_proj"),
    ]
    assert any("self_atn" in warning for warning in plan.warnings)
    with pytest.raises(streamq.InputError, match="self_atn"):
        streamq.plan(shared_model, recipe=path, strict=True)


def test_what_matches_nothing_is_an_error(shared_model, tmp_path):
    other = recipe_file(tmp_path, axquant({"layers.0.attn.wq_a": {}}))
    for options in ({"recipe": other}, {"rule": r".*\.q_proj=8"}, {"explain": "qproj"}):
        with pytest.raises(streamq.InputError, match="nearest"):
            streamq.plan(shared_model, **options)


def test_what_the_runtime_cannot_take_is_reported(shared_model, tmp_path):
    path = recipe_file(tmp_path, {"bits": 4, "model.norm": {"bits": 8}})
    [fallback] = streamq.plan(shared_model, recipe=path).fallbacks
    assert (fallback.name, fallback.codec) == ("model.norm.weight", "copy")
    assert not streamq.plan(shared_model, rule="*=8").fallbacks


def test_a_manifest_repeats_its_run_and_a_repair_needs_no_recipe(shared_model, tmp_path):
    path, first = recipe_file(tmp_path, TOML), tmp_path / "first"
    streamq.quantize(
        shared_model, first, recipe=path, rule="lm_head=6", emit="axquant", shard_size="200KB"
    )
    path.unlink()
    good = contents(first)
    streamq.quantize(shared_model, tmp_path / "again", recipe=first / "streamq-manifest.json")
    assert contents(tmp_path / "again") == good
    with pytest.raises(streamq.InputError, match="Give it first"):
        streamq.plan(shared_model, recipe=["mixed_3_6", first / "streamq-manifest.json"])
    for name in ("streamq-manifest.json", "axquant_quantizer_execution.json"):
        flip_bit(first / name, 900)
        assert streamq.verify(first, source=shared_model, repair=True).repaired
    assert contents(first) == good


def test_resuming_refuses_another_recipe_but_not_a_moved_one(shared_model, tmp_path):
    path, output = recipe_file(tmp_path, TOML), tmp_path / "out"
    interrupt(shared_model, output, share=0.3, recipe=path)
    for options in ({}, {"recipe": path, "rule": "lm_head=8"}):
        with pytest.raises(streamq.InputError, match="the recipe changed"):
            streamq.quantize(shared_model, output, **options)
    moved = shutil.move(path, tmp_path / "moved.toml")
    assert streamq.quantize(shared_model, output, recipe=moved).pieces_resumed


RULES = st.builds(
    "{}={}".format,
    st.sampled_from(
        [
            "layers.0",
            "layers.{1,3}",
            "layers.2.*.k_proj",
            "mlp.gate",
            "layers.1.mlp.gate",
            "up_proj",
            "*",
        ]
        + [f"role:{role}" for role in (Role.HEAD, Role.EXPERT_DOWN, Role.ATTENTION_Q)]
    ),
    st.sampled_from(["copy", "2", "8-g128", "nvfp4"]),
)


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    return generate(
        tmp_path_factory.mktemp("headers") / "m", layers=4, experts=2, headers_only=True
    )


@settings(max_examples=40)
@given(st.lists(RULES, max_size=5), st.sampled_from(["mlx", "safetensors"]))
def test_a_printed_recipe_gives_the_same_codecs(headers, rules, to):
    rules = [rule for rule in rules if to == "mlx" or not rule.startswith("role:")]
    text = api.recipe(headers, revision=None, strict=False, rule=rules, to=to).toml
    path = recipe_file(headers.parent, text)
    assert codecs_of(headers, recipe=path) == codecs_of(headers, rule=rules, to=to)


def test_a_rule_outranks_repacking_and_is_warned_of(tmp_path):
    source = generate(tmp_path / "source", experts=2)
    quantized_sources.requantized(source, quantized_sources.deepseek_v4)
    plan = streamq.plan(source)
    assert any("repacked without loss as mxfp4" in note for note in plan.notes)
    assert ["larger than the source" in warning for warning in plan.warnings] == [True]
    codecs = codecs_of(source, rule=[f"{DOWN0}=4", f"{Q0}=copy"])
    assert [codecs[name] for name in (DOWN0, DOWN1, Q0, Q1)] == [
        "affine-4-g64",
        "mxfp4",
        "copy",
        "mxfp8",
    ]
    warning, _ = streamq.plan(source, rule=f"{DOWN0}=4").warnings
    assert "adds both bytes and error" in warning
    assert not streamq.plan(source, bits=3).warnings
    assert codecs_of(source, to="jang")[DOWN0] == "affine-4-g64"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "jang", "rule": "q_proj=mxfp4"}, "cannot hold mxfp4"),
        ({"to": "mlx", "rule": "q_proj=Q4_K"}, "cannot hold ggml-q4_k"),  # Its rows do not divide.
        ({"to": "jang", "bits": 16}, "takes all experts for quantized"),
        ({"to": "jang", "rule": "role:router=8-g32"}, "reads routers in groups of 64"),
        ({"emit": "axquant", "rule": "q_proj=mxfp8"}, "no word for mxfp8"),
    ],
)
def test_what_a_format_cannot_say_is_refused(options, cause, shared_model):
    with pytest.raises(streamq.InputError, match=cause):
        streamq.plan(shared_model, **options)


def test_a_jang_config_says_what_ran_and_carries_runtime_sections(shared_model, tmp_path):
    given = {
        "quantization": {"profile": "JANG_2L", "quantization_method": "mse"},
        "chat": {"stop_token_ids": [2, 11]},
        "capabilities": {"supports_tools": True, "has_vision": True},
        "mtp": {"artifact_available": True},
    }
    output = tmp_path / "out"
    result = streamq.quantize(
        shared_model, output, recipe=recipe_file(tmp_path, given), emit="axquant"
    )
    assert any("asks for mse" in note for note in result.notes)
    written = json.loads((output / "jang_config.json").read_text())
    assert written["quantization"]["quantization_method"] == "search"
    assert written["chat"] == given["chat"]
    assert written["capabilities"] == {"supports_tools": True, "has_vision": False}
    assert "mtp" not in written
    size = (output / "model.safetensors").stat().st_size
    assert written["runtime"]["total_weight_bytes"] == size
    for name in ("jang_config.json", "axquant_quantizer_execution.json", "config.json"):
        assert codecs_of(shared_model, recipe=output / name) == codecs_of(
            shared_model, recipe="JANG_2L"
        )
    assert not {"jang_config.json", "axquant_quantizer_execution.json"} & {
        *streamq.plan(output).files
    }


def test_the_commands(shared_model, tmp_path):
    assert "JANG_2L" in run("recipe", "--list").stdout
    run("recipe", expect=2)
    printed = run(
        "recipe",
        shared_model,
        "--recipe",
        "mixed_3_6",
        "--rule",
        "model.norm=8",
        "--rule",
        "lm_head=8",
    )
    path = recipe_file(tmp_path, printed.stdout)
    explained = run("plan", shared_model, "--recipe", path, "--explain", "lm_head").stdout
    assert "winner    affine-8-g64: rule" in explained
    assert run_json("recipe", shared_model, "--recipe", path)["toml"] == printed.stdout


@pytest.mark.parametrize(("rule", "is_idle"), [("*=3", True), ("q_proj=3", False)])
def test_bits_that_decide_nothing_give_a_warning(rule, is_idle, shared_model):
    warnings = streamq.plan(shared_model, bits=8, rule=rule).warnings
    assert any("--bits 8 decides nothing" in warning for warning in warnings) == is_idle


def test_a_later_default_overrules_an_earlier_recipe(shared_model, tmp_path):
    path = recipe_file(tmp_path, TOML)
    both = ["mixed_2_6", path]
    assert codecs_of(shared_model, recipe=both) == codecs_of(shared_model, recipe=path)
    [warning] = streamq.plan(shared_model, recipe=both).warnings
    assert "mixed_2_6 decides nothing" in warning
    with pytest.raises(streamq.InputError, match="TOML decides nothing"):
        streamq.plan(shared_model, recipe=both[::-1], strict=True)
