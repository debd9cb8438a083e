"""DeepSeek's FP8, Kimi's INT4 and gpt-oss's MXFP4, through to mlx-lm."""

import functools

import pytest
from decoded_models import text_weights
from moe_checks import check_decoded, check_layout, check_packing
from oracles import (
    torch,
)
from support import quantized_sources
from support.files import edit_json, edit_tensors, manifest_of
from tiny_moe_models import as_published, saved, with_published_names

import streamq


@pytest.fixture
def save_model(shared_model, tmp_path):
    return functools.partial(saved, tmp_path / "source", shared_model)


def as_fp8(model, source):
    exact = quantized_sources.requantized(source, quantized_sources.deepseek_v3)
    put_source_values(model, exact)


def as_int4(model, source):
    edit_json(source / "config.json", as_published)
    edit_tensors(source, with_published_names)
    exact = quantized_sources.requantized(
        source, quantized_sources.kimi_int4, lambda name: ".experts." in name
    )
    edit_json(
        source / "config.json",
        lambda config: config["text_config"].update(
            quantization_config=config.pop("quantization_config")
        ),
    )
    put_source_values(model, {k.removeprefix("language_model."): v for k, v in exact.items()})


def as_mxfp4(model, source):
    def is_expert(name):
        return ".experts." in name and name.endswith("_proj")

    def transpose(tensors):
        tensors.update({k: v.swapaxes(1, 2).copy() for k, v in tensors.items() if is_expert(k)})

    edit_tensors(source, transpose)
    exact = quantized_sources.requantized(source, quantized_sources.gpt_oss, is_expert)
    transpose(exact)
    put_source_values(model, exact)


def put_source_values(model, exact):
    weights = text_weights(model)
    for name, values in exact.items():
        block, _, rest = name.partition(".experts.")
        expert, _, projection = rest.removesuffix(".weight").partition(".")
        if projection == "down_proj":
            place = weights[f"{block}.experts.down_proj"][int(expert)]
        elif projection:
            halves = weights[f"{block}.experts.gate_up_proj"][int(expert)].chunk(2)
            place = halves[projection == "up_proj"]
        elif (place := weights.get(name)) is None:
            continue  # The vision tower.
        place.copy_(torch.from_numpy(values))


def expert_weights(model):
    return {k: v.clone() for k, v in text_weights(model).items() if ".experts." in k}


@pytest.mark.parametrize(
    ("case", "requantize", "lossless"),
    [
        ("deepseek", as_fp8, None),
        ("kimi wrapped", as_int4, "affine-4-g32"),
        ("gpt-oss", as_mxfp4, "mxfp4"),
        ("gpt-oss oblong", as_mxfp4, "mxfp4"),
    ],
)
def test_quantized_sources(case, requantize, lossless, save_model, small_pieces, tmp_path):
    model, source = save_model(case, torch.bfloat16)
    requantize(model, source)
    exact = expert_weights(model)
    for tensor in model.parameters():
        tensor.data.copy_(tensor.bfloat16())  # Decoding gives BF16.
    check_layout(model, source, tmp_path / "plain")
    streamq.dequantize(source, tmp_path / "bf16")
    decoded = type(model).from_pretrained(tmp_path / "bf16", dtype=torch.float32)
    torch.testing.assert_close(text_weights(decoded), text_weights(model), rtol=0, atol=0)

    default = tmp_path / "default"
    if lossless:
        streamq.quantize(source, default, shard_size="200KB")
        check_decoded(model, default)
        torch.testing.assert_close(expert_weights(model), exact, rtol=0, atol=0)
        rest = (t for t in manifest_of(default)["tensors"] if ".experts." not in t["name"])
        assert {t["codec"] for t in rest if t["status"] != "dropped"} == {"copy"}
    else:
        check_packing(model, source, default)
    assert expert_codecs(default) == {lossless or "affine-4-g64"}
    check_packing(model, source, tmp_path / "three bits", bits=3)


def expert_codecs(output):
    records = manifest_of(output)["tensors"]
    return {
        t["codec"]
        for t in records
        if ".experts." in t["name"] and t.get("codec", "copy") not in ("copy", None)
    }
