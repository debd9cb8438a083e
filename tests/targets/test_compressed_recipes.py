"""Plans for compressed-tensors and AutoRound: presets, dialects, fused groups and configs."""

import json
import re
from collections import Counter

import pytest
import recipe_models
from generate_checkpoint import Tensor, generate, write_checkpoint
from support.plans import plan_of, settings_of
from support.recipes import codecs_of, published, recipe_file

import streamq
from streamq import api
from streamq.errors import InputError
from streamq.models.roles import Role, module_role

CT, AR = "compressed-tensors", "auto-round"
Q, OUT, EXPERT = (
    f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.o", "mlp.experts.1.up")
)
MX = {"quant_method": AR, "bits": 8, "act_bits": 8, "data_type": "mx_fp", "group_size": 32}
INT4 = {"num_bits": 4, "group_size": 128}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("moe") / "m", experts=3, width=128, headers_only=True)


def config_of(source, **options):
    plan = plan_of(source, **options)
    return json.loads(plan.files.generated["config.json"])


def groups(**by_name):
    return {"quant_method": CT, "config_groups": by_name}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "codec"),
    [
        ({"to": CT}, "ct-int4-g128"),
        ({"to": CT, "bits": 8, "group_size": 32}, "ct-int8-g32"),
        ({"to": CT, "bits": 16}, "copy"),
        ({"recipe": "w4a16_asym", "group_size": 64}, "ct-int4-g64-asym"),
        ({"recipe": "MXFP4"}, "ct-mxfp4-a4"),
        ({"to": AR}, "ar-mxfp8-a8"),
        ({"to": AR, "bits": 4}, "ar-mxfp4-a4"),
        ({"to": AR, "recipe": "MXFP4"}, "ar-mxfp4-a4"),
        ({"to": AR, "rule": "layers=MXFP4"}, "ar-mxfp4-a4"),
        ({"to": CT, "rule": "layers=MXFP4"}, "ct-mxfp4-a4"),
        ({"to": CT, "rule": "layers=NVFP4A16"}, "ct-nvfp4"),
    ],
)
def test_options_choose_the_codec(options, codec, moe):
    codecs = codecs_of(moe, **options)
    assert codecs[Q] == codecs[EXPERT] == codec
    spared = "lm_head", "model.embed_tokens", "model.layers.0.mlp.gate"
    assert {codecs[name] for name in spared} == {"copy"}
    assert ("quantization_config" in config_of(moe, **options)) == (codec != "copy")


def test_mxfp4_keeps_its_meaning_for_mlx(moe):
    assert codecs_of(moe, rule="q_proj=MXFP4")[Q] == "mxfp4"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": CT, "bits": 3}, "Give 4, 8 or 16"),
        ({"to": AR, "group_size": 64}, "leave out --group-size"),
        ({"recipe": "FP8_DYNAMIC", "group_size": 64}, "fixes its own groups"),
        ({"to": AR, "recipe": "W4A16"}, "cannot hold ct-int4-g128"),
        ({"to": "mlx", "recipe": "W4A16"}, "cannot hold"),
        ({"to": CT, "emit": "axquant"}, "AXQuant|axquant"),
        ({"to": CT, "rule": "k_proj=W8A16"}, r"joins .*self_attn.\{q_proj,k_proj,v_proj\}"),
        ({"to": AR, "rule": "experts.2=copy"}, r"joins model.layers.0.mlp.experts.\*"),
    ],
)
def test_impossible_options_are_refused(options, message, moe):
    with pytest.raises(InputError, match=message):
        streamq.plan(moe, **options)


def test_sources_that_transformers_cannot_take_are_refused(reference, model):
    with pytest.raises(InputError, match=r"MLX folder.*dequantize"):
        streamq.plan(reference, to=CT)
    (model / "config.json").unlink()
    with pytest.raises(InputError, match=r"has no config\.json"):
        streamq.plan(model, to=AR)


def test_a_layers_experts_fall_back_together(shared_model):
    codecs = codecs_of(shared_model, to=CT)
    assert {codec for name, codec in codecs.items() if ".experts." in name} == {"ct-int4-g64"}
    with pytest.raises(InputError, match="joined with a tensor whose rows of 64"):
        streamq.plan(shared_model, to=CT, strict=True)


def test_an_unknown_stack_is_cut_with_a_warning(tmp_path):
    tensors = {"layers.0.experts.gate_up_proj": Tensor(Role.LINEAR, "BF16", (2, 512, 128))}
    source = write_checkpoint(
        tmp_path / "m", {"model_type": "x", "hidden_size": 128, "vocab_size": 256}, tensors, None
    )
    plan = streamq.plan(source, to=CT)
    assert plan.quantized_share == 1
    assert "not known to load x" in plan.warnings[0]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("model.layers.3.mlp.experts.7.gate_and_up_proj.weight", "expert_gate"),
        ("model.layers.3.mlp.gate.wg.weight", "router"),
        ("model.layers.3.mlp.shared_expert_gate.weight", "router"),
        ("backbone.layers.0.mixer.A_log", "parameter"),
        ("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight", "embedding"),
        ("transformer.wpe.weight", "embedding"),
        ("model.visual.blocks.0.attn.qkv.weight", "tower"),
        ("audio_tower.layers.1.fc1.weight", "tower"),
        ("model.decoder.project_in.weight", "outer"),
        ("embed_out.weight", "head"),
        ("net.stages.2.mystery.weight", "linear"),
    ],
)
def test_roles(name, role):
    assert module_role(name, (8, 8)) == role


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "W4A16", "rule": ["layers.1.mlp=NVFP4A16", "o_proj=copy", "lm_head=W8A16"]},
        {"recipe": "FP8_BLOCK", "rule": "layers.0.self_attn=W4A16_ASYM"},
        {"to": AR, "rule": ["experts=MXFP4", "layers.1.self_attn.o_proj=copy", "lm_head=MXFP4"]},
        {"to": AR},
    ],
)
def test_the_config_and_the_folded_recipe_give_the_plan_again(options, moe, tmp_path):
    expected, config = codecs_of(moe, **options), config_of(moe, **options)
    block = json.dumps(config["quantization_config"], indent=1)
    forms = [
        config,
        f'```json\r\n"quantization_config": {block},\r\n```',
        "\ufeff" + "\n".join(f"| {line} |" for line in block.splitlines()),
        api.recipe(moe, revision=None, strict=False, **options).toml,
    ]
    for form in forms:
        path = recipe_file(tmp_path, form)
        assert codecs_of(moe, recipe=path) == expected
        assert not streamq.plan(moe, recipe=path).unmatched_rules


@pytest.mark.quick
def test_compressed_tensors_precedence(moe, tmp_path):
    config = groups(
        b={"targets": ["re:model.*o_proj$"], "weights": INT4 | {"group_size": 32}},
        a={"targets": ["re:.*o_proj$", "re:q_proj"], "weights": INT4 | {"group_size": 64}},
        W8A16=["Linear"],
        c={"targets": [OUT, "model.layers.1.mlp.gate"], "weights": INT4},
    ) | {"ignore": ["re:.*experts", "model.layers.1.mlp.gate", "lm_hed"]}
    path = recipe_file(tmp_path, config)
    codecs = codecs_of(moe, recipe=path)
    names = OUT, OUT.replace("0", "1"), Q, EXPERT, "lm_head"
    expected = ["ct-int4-g128", "ct-int4-g64", "ct-int8-g128", "copy", "ct-int8-g128"]
    assert [codecs[name] for name in names] == expected
    unmatched = {rule.rule: rule.nearest for rule in streamq.plan(moe, recipe=path).unmatched_rules}
    assert unmatched == {"regex q_proj": Q, "lm_hed": "lm_head"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MX | {"packing_format": "auto_round:auto_gptq"}, "packing_format"),
        (MX | {"data_type": "nv_fp"}, "data_type 'nv_fp'"),
        (MX | {"act_dynamic": False}, "act_dynamic"),
        (MX | {"static_kv_dtype": "fp8"}, "static_kv_dtype"),
        (MX | {"extra_config": {"a.b": {"bits": 6}}}, "a.b: streamq does not write bits 6"),
        (MX | {"extra_config": {"a.b": {"bits": "4"}}}, "a.b: Expected `int`"),
        (MX | {"extra_config": {"a(": {"bits": 4}}}, "not a regular expression"),
        (MX | {"extra_config": []}, "extra_config"),
        (MX | {"block_name_to_quantize": "transformer.h"}, "matches no tensor"),
        (groups(), "no targets"),
        (groups(W4A8=["Linear"]), "W4A8: streamq does not write"),
        (groups(W4A16=["Embedding"]), "no class but Linear"),
        (groups(W4A16=["re:nothing"]), "matches no tensor"),
        (groups(W4A16=["Linear"]) | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (groups(g={"targets": ["Linear"], "weights": INT4 | {"num_bits": 3}}), "num_bits 3"),
        (groups(g={"targets": ["Linear"], "weights": INT4 | {"actorder": "group"}}), "actorder"),
        (groups(g={"targets": ["Linear"], "weights": INT4, "input_activations": {}}), "input_ac"),
    ],
)
def test_what_is_not_written_is_refused_by_name(config, message, moe, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        streamq.plan(moe, recipe=recipe_file(tmp_path, config))


def test_the_published_autoround_recipe_is_honoured(tmp_path):
    source, path = recipe_models.hunyuan_image(tmp_path / "h"), published("autoround-mx.txt")
    codecs = codecs_of(source, recipe=path, strict=True)
    assert Counter(codecs.values()) == {"ar-mxfp4-a4": 4096, "ar-mxfp8-a8": 128, "copy": 105}
    for name, codec in codecs.items():
        if re.search(r"\.experts\.", name):
            assert codec == "ar-mxfp4-a4"
        elif re.match(r"model\.layers.*_proj", name):
            assert codec == "ar-mxfp8-a8"
    assert len(settings_of(recipe=path).as_note()) < 6000
    assert len(json.dumps(config_of(source, recipe=path))) < 3000
    folded = api.recipe(source, revision=None, strict=True, recipe=path)
    assert any("iters: 50" in warning for warning in folded.warnings)
    text = folded.toml
    assert len(text.splitlines()) < 20
    assert codecs_of(source, recipe=recipe_file(tmp_path, text)) == codecs
