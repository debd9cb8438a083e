"""What generic rules and family files refuse. runtimes/ checks what they accept."""

import numpy as np
import pytest
from generate_checkpoint import generate
from support.files import edit_json, edit_tensors, raw_tensors
from support.recipes import codecs_of, recipe_file

import streamq
from streamq.families.registry import family_names
from streamq.families.user_family import parse_family

pytestmark = pytest.mark.quick

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
BASE = 'extends = ["qwen3_moe"]\n'


@pytest.fixture
def unknown(model):
    edit_json(model / "config.json", lambda config: config.update(model_type="mystery"))
    return model


def test_generic_rules_give_the_family_s_own_tensors(unknown, shared_model):
    generic, known = streamq.plan(unknown), streamq.plan(shared_model)
    assert sorted(map(str, generic.groups)) == sorted(map(str, known.groups))
    with pytest.raises(streamq.InputError, match="untested"):
        streamq.plan(unknown, strict=True)


def without(*prefixes):
    return lambda tensors: [
        tensors.pop(name) for name in list(tensors) if name.startswith(prefixes)
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without(EXPERT), "incomplete"),
        (without("model.layers.1.mlp.experts.11."), "incomplete"),
        (without("model.layers.0."), "no tensor under layers.0"),
        (without("lm_head"), "no lm_head"),
        (lambda t: t.update({"model.layers.2.x.weight": t[EXPERT]}), "beyond num_hidden_layers"),
        (lambda t: t.update({"model.table": np.ones((4000, 128), np.float32)}), "unconventional"),
        (
            lambda t: t.update(
                {"model.layers.0.moe.experts.gate_up_proj": np.ones((2, 128, 64), np.float32)}
            ),
            "not laid out",
        ),
    ],
)
def test_generic_rules_do_not_guess(change, cause, unknown):
    edit_tensors(unknown, change)
    with pytest.raises(streamq.InputError, match=f"{cause}.*--family"):
        streamq.plan(unknown)


@pytest.mark.parametrize("family", family_names())
def test_a_file_may_extend_any_family(family):
    assert parse_family(f'extends = ["{family}"]', "file").weights


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("extends = ", "not a family file"),
        ("version = 2", "Upgrade streamq"),
        ('extends = ["../x"]', "extends is not"),
        (BASE + 'module = "os"', "can only be inherited"),
        (BASE + "expert = 1", "unknown field `expert`"),
        (BASE + 'drop = { "(" = "why" }', "not a regular expression"),
        (BASE + '[weights.x]\nrole = "linear"', "neither names nor fused"),
        (BASE + '[weights.router]\nnames = ["a.{layer.real}.b"]', "must hold nothing in braces"),
        (
            BASE
            + '[weights.expert_up]\nmlx = "model.layers.{layer}.mlp.switch_mlp.gate_proj.weight"',
            "two weights",
        ),
        (BASE + '[weights.router]\nshape = ["experts"]', "experts is missing"),
        (BASE + "weights.router = false", "is not a tensor of this family"),
        (BASE + "mlx.requires = { hidden = 3 }", "with hidden unset"),
        (BASE + 'defaults = { rope_scaling = "x" }', "rope_scaling must be a table"),
        (BASE + 'defaults = { rope_theta = "x" }', "rope_theta must be a number"),
        (BASE + "defaults = { foo = 1979-05-27 }", "foo holds a date"),
        (BASE + "weights.final_norm.add = nan", "has add = nan"),
        ('weights = {}\ndrop = { "." = "why" }', "keeps no embedding"),
    ],
)
def test_a_bad_family_file_is_explained(text, cause, unknown, tmp_path):
    with pytest.raises(streamq.InputError, match=cause):
        streamq.plan(unknown, family=recipe_file(tmp_path, text))


def test_a_family_file_must_use_each_value_once(tmp_path):
    source = generate(tmp_path / "fused", experts=2, fused=True)
    with pytest.raises(streamq.InputError, match="exactly once"):
        streamq.plan(source, family=recipe_file(tmp_path, BASE + "[weights.expert_up]\nhalf = 0"))


def test_only_a_family_can_undo_mlx_s_layout(unknown, tmp_path):
    streamq.quantize(unknown, tmp_path / "mlx", bits=8)
    with pytest.raises(streamq.InputError, match=r"cannot undo.*--family"):
        streamq.dequantize(tmp_path / "mlx", tmp_path / "out")
    streamq.dequantize(tmp_path / "mlx", tmp_path / "out", family=recipe_file(tmp_path, BASE))
    assert raw_tensors(tmp_path / "out").keys() == raw_tensors(unknown).keys()


@pytest.mark.parametrize("model_type", ["mystery", "olmo3"])
def test_rope_by_layer_type_that_would_be_lost_is_refused(model_type, model):
    sets = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 50.0}}
    change = {"model_type": model_type, "rope_parameters": sets}
    edit_json(model / "config.json", lambda config: config.update(change))
    with pytest.raises(streamq.InputError, match="rope differs between layer types"):
        streamq.plan(model)


def test_generic_rules_keep_clear_of_what_mlx_lm_changes(model):
    edit_json(model / "config.json", lambda config: config.update(model_type="baichuan_m1"))
    assert codecs_of(model, rule="lm_head=8")["lm_head"] == "copy"
    assert any("normalizes a head" in warning for warning in streamq.plan(model).warnings)
    edit_json(model / "config.json", lambda config: config.update(model_type="falcon_h1"))
    with pytest.raises(streamq.InputError, match=r"multiplies its matrices.*--family"):
        streamq.plan(model)


def test_an_assumed_key_may_be_unset(unknown, tmp_path):
    family = recipe_file(tmp_path, BASE + "mlx.assumes = { hidden = 3 }")
    assert any("hidden unset" in each for each in streamq.plan(unknown, family=family).warnings)
