"""Reading recipes: dialects, and faults."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.recipes import axquant, codecs_of, recipe_file

import streamq
from streamq.checkpoints.name_search import NameSearch
from streamq.recipes import patterns
from streamq.recipes.patterns import names_matching

pytestmark = pytest.mark.quick

Q0, Q1 = (f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1))
BLOCK = {"bits": 3, "group_size": 32, "lm_head": {"bits": 6, "group_size": 64}, Q1: False}
JANG = {"format": "jang", "quantization": {"profile": "JANG_3M"}}


def test_an_mlx_block(shared_model, tmp_path):
    block = BLOCK | {Q0: {"mode": "mxfp8"}, "model.layers.0.mlp.gate": True}
    codecs = codecs_of(shared_model, recipe=recipe_file(tmp_path, block))
    assert [codecs[name] for name in ("lm_head", Q0, Q1, "model.embed_tokens")] == [
        *("affine-6-g64", "mxfp8", "copy", "affine-3-g32")
    ]
    assert [codecs[f"model.layers.{n}.mlp.gate"] for n in (0, 1)] == ["affine-3-g32", "copy"]


def test_of_a_repeated_key_the_last_wins_with_a_warning(shared_model, tmp_path):
    clean = streamq.plan(shared_model, recipe=recipe_file(tmp_path, {"bits": 3}))
    found = streamq.plan(shared_model, recipe=recipe_file(tmp_path, '{"bits": 8, "bits": 3}'))
    assert found.fingerprint == clean.fingerprint
    assert any("'bits' twice, with different values" in each for each in found.warnings)


def test_axquant_leaves_alone_what_it_does_not_list(shared_model, tmp_path):
    experts = {f"model.layers.1.mlp.experts.{n}.up_proj": {"bits": 3} for n in range(12)}
    records = {Q0: {"bits": 6, "method": "gptq"}, Q1: {"success": False}, **experts}
    path = recipe_file(tmp_path, axquant(records))
    codecs = codecs_of(shared_model, recipe=path)
    assert {name: codec for name, codec in codecs.items() if codec != "copy"} == {
        Q0: "affine-6-g64",
        "model.layers.1.mlp.switch_mlp.up_proj": "affine-3-g64",
    }
    warnings = " ".join(streamq.plan(shared_model, recipe=path).warnings)
    assert "asks for gptq" in warnings
    assert "success false" in warnings


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xff\x00\xfe", "not text"),
        ("\n```\n```", "it is empty"),
        ("version = 1", "neither a default nor"),
        (b"\x08" + bytes(7) + b"{}      ", "binary file"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary file"),
        ('default = "copy"'.encode("utf-16")[:-3], "not valid TOML: Unterminated string"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        ("<!DOCTYPE html>\n<html>", "a web page"),
        ("{\\rtf1\\ansi default = 4}", "rich text"),
        ("quant_stage:\n  quant_modifiers:", "not valid TOML.*near 'quant_stage:'"),
        ("```\ndefault = mxfp4\n```", "not valid TOML.*line 2.*near 'default = mxfp4'"),
        ("default = 4\ndefault = 8\n", "given twice.*near 'default = 8'"),
        ('Default = "mxfp4"', "unknown field `Default`"),
        ('{"bits\u201d: 4, "mode": "affine"}', "right double quotation mark"),
        ('{"bits": 4,\n"a\\.b": false}', r"Invalid escape .*\(at line 2"),
        (
            {"quant_method": "auto-round", "data_type": "mx_fp", "group_size": 32, "Bits": 8},
            "'Bits' for bits",
        ),
        ({"config_groups": {"W4A16": ["Linear"]}, "ignore ": ["lm_head"]}, "'ignore ' for ignore"),
        ('{"bits": 4, "\\ud800": false}', "surrogate pair"),
        ('{"\u00e9\u00e9\u00e9": 1,\n"a"\n4}', r"Missing a colon .*\(at line 3\), near '4}'"),
        ('{"bits": 4}, {"bits": 8}', "More follows"),
        ('[[rule]]\nname = "{0-{999999999}}"\ncodec = 4', "braces within braces"),
        ('{"bits": 4,', "not valid JSON: It ends too soon"),
        ({"model_type": "llama"}, "no quantization settings"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "no quantization settings"),
        ({"bits": 7}, "7 bits"),
        ({"bits": 4, Q0: {"bits": 4, "group": 32}}, f"{Q0}: MLX has no parameter group"),
        ({"bits": 4, Q0: 8}, "an override is"),
        ({"mode": "mxfp4", "group_size": 64}, "not a codec"),
        (axquant({Q0: {"bits": "4"}}), r"records\[0\].bits"),
        (axquant({Q0: {"method": "hqq"}}), "hqq"),
        (axquant({}) | {"schema_version": "axquant.plan.v1"}, "its schema is"),
        (
            axquant({}) | {"records": [axquant({Q0: {"bits": n}})["records"][0] for n in (4, 8)]},
            "both",
        ),
        ({"format": "jang", "quantization": {"profile": "JANG_9Z"}}, "JANG_9Z"),
        (JANG | {"weight_format": "mxtq"}, "weight_format mxtq"),
        *(
            ({"quantization": {"profile": "JANG_2L", option: value}}, f"sets {option},")
            for option, value in {
                "hadamard_rotation": True,
                "expert_prune_keep": 96,
                "split_gate_bits": 4,
                "n2_down_bits": 3,
            }.items()
        ),
        ("version = 2\nnew = 1", "Upgrade streamq"),
        ({"format": "streamq-manifest", "version": 99, "settings": {}}, "Upgrade streamq"),
        ("defualt = 4", "defualt"),
        ('[[rule]]\nrole = "expert"\ncodec = 4', "rule 1: 'expert' is not a role"),
        ('[[rule]]\nlayers = "3-1"\ncodec = 4', "not a set of numbers"),
        ("[[rule]]\nname = []\ncodec = 4", "empty"),
        ('[[rule]]\nname = "a.{0-999999}"\ncodec = 4', "patterns"),
        ('[[rule]]\ntensor = "a.{0-999999}.{0-999999}"\ncodec = 4', "names over"),
    ],
)
def test_a_bad_recipe_is_explained(content, cause, shared_model, tmp_path):
    path = recipe_file(tmp_path, content)
    with pytest.raises(streamq.InputError, match=f"(?s)^{re.escape(str(path))}: .*{cause}"):
        streamq.plan(shared_model, recipe=path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "JANG_2X"}, "Did you mean JANG_2"),
        ({"recipe": "."}, "it is a folder"),
        ({"recipe": "mixed_3_6", "bits": 4}, "nothing to decide"),
        ({"recipe": "mixed_3_6", "group_size": 48}, "--group-size 48"),
        ({"recipe": "mixed_3_6", "to": "safetensors"}, "Use --to mlx"),
        ({"rule": "q\udcff=8"}, "not UTF-8"),
        ({"rule": "q_proj"}, "PATTERN=CODEC"),
        ({"rule": "q_proj=int4"}, "not a codec"),
        ({"emit": "onnx"}, "--emit 'onnx'"),
    ],
)
def test_a_bad_option_is_explained(options, cause, shared_model):
    with pytest.raises(streamq.InputError, match=cause):
        streamq.plan(shared_model, **options)


@given(
    st.sets(
        st.lists(
            st.sampled_from(["a", "w1", "0", "1", "2", "3", "10", "01"]), min_size=1, max_size=6
        ).map(".".join),
        max_size=60,
    )
)
def test_folded_names_expand_to_exactly_themselves(names):
    folded = patterns.fold(names)
    assert sorted(name for each in folded for name in patterns.expand(each)) == sorted(names)
    assert sum(map(patterns.count_names, folded)) == len(names)


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("layers.1", [0]),
        ("up_proj", [0, 1]),
        ("*_proj", [0, 1, 2]),
        ("model.layers.*.mlp.up_proj", [0, 1]),
        ("layers.{2-12}.*.weight", [1, 2]),
        ("layers.1?.", [1]),
        ("layers.[12]", [0, 2]),
        ("proj", []),
        ("*a" * 200, []),
    ],
)
def test_patterns_match_whole_parts_of_a_name(pattern, matched):
    names = [
        f"model.layers.{rest}_proj.weight" for rest in ("1.mlp.up", "12.mlp.up", "2.mlp.gate_up")
    ]
    found = names_matching(pattern, [*names, "a" * 199], NameSearch())
    assert sorted(map(names.index, found)) == matched
