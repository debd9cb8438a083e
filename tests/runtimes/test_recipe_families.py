"""The families of the published recipes, in mlx-lm and mlx-vlm."""

import json
import shutil

import numpy as np
import pytest
from oracles import decoded_by_mlx, jang_logits, load_in_torch, mlx_logits, relative_error
from recipe_families import FAMILIES, Tiny, tiny
from safetensors.numpy import load_file
from support.files import edit_json

import streamq
from streamq.families.recognition import recognize
from streamq.targets.mlx import MlxTarget

NO_PREDICTION = {"num_nextn_predict_layers": 0}
CASES = {
    **{
        f"{family} {form}": (family, form, {})
        for family in FAMILIES
        for form in ("published", "saved", "fused")
    },
    "nemotron_h latent, with biases and an MLP": (
        "nemotron_h",
        "published",
        {"hybrid_override_pattern": "M-*E", "moe_latent_size": 64, "use_bias": True},
    ),
    "nemotron_h dense, with older keys": (
        "nemotron_h",
        "published",
        {"hybrid_override_pattern": "M-*-", "mamba_n_groups": 4, "mamba_conv_bias": False}
        | {"mamba_dt_limit": [0.3, 0.8], **NO_PREDICTION},
    ),
    "step3p5 dense": ("step3p5", "saved", {"moe_layers_enum": ""}),
    "step3p5 with defaults that mlx-lm does not share": (
        "step3p5",
        "published",
        {"moe_layers_enum": None, "layer_types": None, "rope_theta": 900.0}
        | {"partial_rotary_factors": None},
    ),
    "deepseek_v4 native": ("deepseek_v4", "native", {}),
    "deepseek_v4 with defaults that mlx-vlm does not share": (
        "deepseek_v4",
        "published",
        {"compress_ratios": None, "qk_rope_head_dim": None, "num_hash_layers": None},
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def published(request, tmp_path_factory):
    return tiny(request.param, tmp_path_factory.mktemp("published"))


@pytest.mark.parametrize("case", CASES)
def test_layout_and_packing(case, tmp_path):
    family, form, changes = CASES[case]
    model = tiny(family, tmp_path / "source", form, **changes)
    plain, packed = tmp_path / "plain", tmp_path / "packed"
    streamq.quantize(model.folder, plain, bits=16, strict=True)
    assert relative_error(model.runtime_logits(plain), model.reference_logits()) <= 1e-4
    assert streamq.quantize(model.folder, packed, bits=4, shard_size="300KB").quantized_share > 0.9
    assert relative_error(model.runtime_logits(packed), model.decoded_logits(packed)) <= 1e-5


def test_our_output_is_a_source_again(published, tmp_path):
    plain, packed, again = tmp_path / "plain", tmp_path / "packed", tmp_path / "again"
    streamq.quantize(published.folder, plain, bits=16)
    streamq.quantize(plain, again, bits=16)
    assert relative_error(published.runtime_logits(again), published.reference_logits()) <= 1e-4
    assert (again / "config.json").read_text() == (plain / "config.json").read_text()

    streamq.quantize(plain, packed, bits=8)
    streamq.quantize(packed, tmp_path / "decoded", bits=16)
    expected, found = dict(decoded_by_mlx(packed)), dict(decoded_by_mlx(tmp_path / "decoded"))
    assert found.keys() == expected.keys()
    for name, values in expected.items():  # Quantized sources are decoded to BF16.
        np.testing.assert_allclose(found[name], values, rtol=2**-8, atol=1e-7, err_msg=name)


def test_dequantizing_restores_the_published_tensors(published, tmp_path, monkeypatch):
    streamq.quantize(published.folder, tmp_path / "mlx", bits=16)
    streamq.dequantize(tmp_path / "mlx", tmp_path / "back")
    source = load_file(published.folder / "model.safetensors")
    back = load_file(tmp_path / "back" / "model.safetensors")
    assert all("mtp." in name or "eh_proj" in name for name in source.keys() - back.keys())
    for name, values in back.items():
        np.testing.assert_allclose(values, source[name], rtol=0, atol=2e-7, err_msg=name)
    if published.family != "step3p5":  # transformers has no class for its text model with a head.
        loaded = Tiny(published.family, tmp_path / "back", load_in_torch(tmp_path / "back"))
        assert relative_error(loaded.reference_logits(), published.reference_logits()) <= 1e-6


def test_step3p5_runs_in_jang_s_loader(tmp_path):
    model, output = tiny("step3p5", tmp_path / "source"), tmp_path / "out"
    streamq.quantize(model.folder, output, to="jang", method="rtn")
    assert relative_error(jang_logits(output), mlx_logits(output)) <= 1e-6


def test_a_target_can_keep_the_prediction_block(tmp_path, monkeypatch):
    model = tiny("nemotron_h", tmp_path / "source")
    streamq.quantize(model.folder, tmp_path / "without", bits=16)
    assert not [name for name, _ in decoded_by_mlx(tmp_path / "without") if "mtp" in name]

    monkeypatch.setattr(
        MlxTarget, "read_model", lambda _, source, __: recognize(source, None, "jang")
    )
    output = tmp_path / "with"
    streamq.quantize(model.folder, output, bits=16)
    source = load_file(model.folder / "model.safetensors")
    experts = "mtp.layers.1.mixer.experts.{}.{}_proj.weight"
    for stack, projection in (("fc1", "up"), ("fc2", "down")):
        each = [source.pop(experts.format(number, projection)) for number in range(12)]
        source[f"mtp.layers.1.mixer.switch_mlp.{stack}.weight"] = np.stack(each)
    np.testing.assert_equal(
        {name: values.numpy() for name, values in decoded_by_mlx(output) if "mtp" in name},
        {name: values for name, values in source.items() if "mtp" in name},
    )
    assert json.loads((output / "config.json").read_text())["num_nextn_predict_layers"] == 1
    assert relative_error(model.runtime_logits(output), model.reference_logits()) <= 1e-4


REFUSED = {
    "nemotron_h": [
        {"hybrid_override_pattern": "MX"},
        {"hybrid_override_pattern": None},
        {"layers_block_type": ["mamba", []]},
        {"mtp_hybrid_override_pattern": 3},
        {"mlp_bias": True},
    ],
    "step3p5": [
        {"layer_types": ["full_attention"]},
        {"moe_layers_enum": "1,two"},
        {"rope_theta": [1.0]},
        {"attention_other_setting": 96},
        {"rope_parameters": {"full_attention": {}}},
    ],
    "deepseek_v4": [
        {"compress_ratios": [0, 0, 4, 64]},
        {"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]},
        {"num_hash_layers": "2"},
        {"partial_rotary_factor": "half"},
        {"attention_bias": True},
    ],
}


def test_a_bad_config_is_refused_by_its_key(published, tmp_path):
    for number, change in enumerate(REFUSED[published.family]):
        source = shutil.copytree(published.folder, tmp_path / str(number))
        edit_json(source / "config.json", lambda config, change=change: config.update(change))
        with pytest.raises(streamq.InputError, match=rf"config\.json: .*{next(iter(change))}"):
            streamq.plan(source)
