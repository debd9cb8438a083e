"""The full-size stand-ins for the recipes' models."""

import pytest
from recipe_models import deepseek_v4_flash, nemotron_lightning, step3p5_48_layers

import streamq


@pytest.mark.parametrize("write", [nemotron_lightning, step3p5_48_layers, deepseek_v4_flash])
def test_each_plans_with_no_fallback_or_departure(write, tmp_path):
    streamq.plan(write(tmp_path / "source"), strict=True)


def test_generated_fp4_and_fp8_weights_convert(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 256, "moe_intermediate_size": 128}
    sizes |= {"n_routed_experts": 8, "num_attention_heads": 8, "o_lora_rank": 64}
    source = deepseek_v4_flash(tmp_path / "source", layers=4, headers_only=False, **sizes)
    assert streamq.quantize(source, tmp_path / "out", bits=4).quantized_share > 0.9
