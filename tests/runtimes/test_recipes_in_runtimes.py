"""Recipes and presets, held against the tools whose formats they are."""

import math

import numpy as np
import pytest
from generate_checkpoint import generate
from oracles import TOKENS, jang_logits, mlx_lm, mlx_logits, mx, relative_error
from recipe_families import tiny
from support.files import raw_tensors
from support.recipes import codecs_of, published
from tiny_moe_models import saved

import streamq
from streamq.recipes.presets import jang_profiles, mlx_mixed

jang_allocate = pytest.importorskip("jang_tools.allocate")
axquant_loading = pytest.importorskip("axquant.schema.loading")


@pytest.mark.parametrize(
    ("family", "form", "recipe", "widths"),
    [
        ("deepseek_v4", "native", "axquant-execution.json", {4, 8}),
        ("step3p5", "published", "mlx-mixed.json", {3, 4, 6}),
        ("nemotron_h", "published", "jang-config.json", {2, 3, 4, 6, 8}),
    ],
)
def test_a_published_recipe_runs_on_a_tiny_model(family, form, recipe, widths, tmp_path):
    model, output = tiny(family, tmp_path / "source", form), tmp_path / "out"
    streamq.quantize(model.folder, tmp_path / "plain", bits=16)
    assert (
        relative_error(model.runtime_logits(tmp_path / "plain"), model.reference_logits()) <= 1e-4
    )
    streamq.quantize(model.folder, output, recipe=published(recipe), emit="axquant")
    logits = model.runtime_logits(output)
    assert relative_error(logits, model.decoded_logits(output)) <= 1e-5
    done = axquant_loading.load_quantizer_execution_manifest(
        output / "axquant_quantizer_execution.json"
    )
    assert done.schema_version == "axquant.quantizer-execution.v1"
    assert {record.bits for record in done.records} == widths
    if family == "nemotron_h":
        assert relative_error(jang_logits(output), mlx_logits(output)) <= 1e-6
        kept, source = streamq.open(output), streamq.open(model.folder)
        expert = source["mtp.layers.1.mixer.experts.10.up_proj.weight"].compute()
        assert (
            relative_error(kept["mtp.layers.1.mixer.switch_mlp.fc1.weight"][10].compute(), expert)
            < 0.11
        )


def test_repacked_codes_run_in_mlx_vlm(tmp_path):
    model, output = tiny("deepseek_v4", tmp_path / "source", "native"), tmp_path / "out"
    lossless = [
        f"{name}={codec}" for name, codec in codecs_of(model.folder).items() if "mxfp" in codec
    ]
    assert {rule[-5:] for rule in lossless} == {"mxfp4", "mxfp8"}
    streamq.quantize(model.folder, output, bits=16, rule=lossless)
    assert relative_error(model.runtime_logits(output), model.reference_logits()) <= 1e-4


def test_axquant_reads_mxfp4_and_fallbacks(tmp_path):
    source, output = generate(tmp_path / "source", "llama", width=100), tmp_path / "out"
    streamq.quantize(source, output, rule="q_proj=mxfp4", emit="axquant")
    done = axquant_loading.load_quantizer_execution_manifest(
        output / "axquant_quantizer_execution.json"
    )
    assert {(r.method.value, r.fallback) for r in done.records} == {
        ("affine", False),
        ("mxfp4", False),
        ("bf16", True),
    }


@pytest.mark.parametrize("preset", mlx_mixed.DESCRIPTIONS)
def test_a_mixed_preset_gives_mlx_lm_s_bytes(preset, tmp_path):
    source = generate(tmp_path / "source", "mixtral", layers=9, experts=2)
    mlx_lm.convert(
        str(source),
        str(tmp_path / "theirs"),
        quantize=True,
        q_group_size=64,
        quant_predicate=preset,
    )
    streamq.quantize(source, tmp_path / "ours", recipe=preset, method="rtn")
    assert raw_tensors(tmp_path / "ours") == raw_tensors(tmp_path / "theirs")


@pytest.mark.parametrize(("family", "experts"), [("llama", 0), ("qwen3_moe", 8), ("mixtral", 256)])
def test_profiles_give_jang_s_widths(family, experts, tmp_path):
    source = generate(
        tmp_path / "source", family, layers=6, experts=experts, width=256, headers_only=True
    )
    shapes = {
        name: array.shape for name, array in streamq.open(source).items() if "experts" not in name
    }
    shapes |= {name: (256, 128) for name in streamq.open(source) if name not in shapes}
    blocks = [
        (n, math.prod(s) // 64)
        for n, s in sorted(shapes.items())
        if len(s) > 1 and ".gate." not in n
    ]
    for profile in jang_profiles.DESCRIPTIONS:
        if profile in jang_allocate.JANG_PROFILES:
            theirs = jang_allocate.allocate_bits_profile_compact(blocks, profile, experts)
        else:
            theirs = jang_allocate.allocate_bits_budget_compact(blocks, int(profile[5]), experts)
        differing = [
            found.name
            for found in streamq.plan(source, recipe=profile, explain="*").explanations
            for name in [found.sources[0].replace(f"{{0-{experts - 1}}}", "0")]
            if found.codec
            != (
                f"affine-{theirs[name]}-g{128 if experts > 150 else 64}"
                if name in theirs
                else "copy"
            )
        ]
        # To meet an average, JANG lowers single experts; a stack can only move as one.
        assert not [
            name for name in differing if not (profile.endswith("K") and "switch_mlp" in name)
        ], profile
    assert set(jang_profiles.DESCRIPTIONS) == {
        *jang_allocate.JANG_PROFILES,
        *jang_allocate.JANG_K_TARGETS,
    }


@pytest.mark.parametrize("case", ["qwen", "gemma moe", "gpt-oss", "deepseek", "glm"])
def test_jang_reads_other_families_as_mlx_lm_does(case, shared_model, tmp_path):
    """It would shift Qwen's norms a second time, unless told."""
    (_, source), output = saved(tmp_path / "source", shared_model, case), tmp_path / "out"
    streamq.quantize(source, output, recipe="JANG_3K")
    found, (model, _) = jang_logits(output), mlx_lm.load(str(output))
    if case == "deepseek":
        model.set_dtype(mx.bfloat16)  # As JANG's loader does for latent attention.
    model.set_dtype(mx.float32)
    assert relative_error(found, np.array(model(mx.array(TOKENS)))) <= 1e-6
