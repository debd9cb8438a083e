"""Each quantized source against the tools of its own format."""

import json
import shutil

import numpy as np
import pytest
from generate_checkpoint import generate
from oracles import decoded_by_mlx, mlx_lm, mx, torch
from safetensors.torch import load_file, save_file
from support.files import edit_json
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import streamq

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")

NAME = "model.layers.0.mlp.up_proj.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def saved(folder, block, tensors):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": block}))
    return folder


def assert_decodes_to(source, expected):
    """Both lazily and in a job. `expected` is rounded to BF16 once."""
    output = source.with_name("decoded")
    streamq.quantize(source, output, bits=16, to="safetensors")
    arrays = streamq.open(source)
    written = {k: v for file in output.glob("*.safetensors") for k, v in load_file(file).items()}
    assert arrays.keys() == written.keys() == expected.keys()
    for name, values in expected.items():
        wanted = values.to(written[name].dtype).float().numpy()
        np.testing.assert_array_equal(arrays[name], wanted)
        np.testing.assert_array_equal(written[name].float().numpy(), wanted)
    return written


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8_codes(shape):
    codes = random_bytes(shape)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)


def block_scales(shape, dtype):
    if dtype.itemsize == 1:
        return random_bytes(shape, 100, 140).view(dtype)
    return (1e-4 + 1e-2 * torch.rand(shape)).to(dtype)


def by_transformers(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8], ids=str
)
@pytest.mark.parametrize("shape", [(256, 384), (300, 203), (5, 7), (3, 130, 160)], ids=str)
def test_block_fp8_agrees_with_transformers(shape, dtype, tmp_path):
    *matrices, rows, columns = shape
    down, across = -(-rows // 128), -(-columns // 128)
    # transformers takes only whole blocks, so it gets the matrix that ours was cut from.
    whole = fp8_codes((*matrices, 128 * down, 128 * across))
    scales = block_scales((*matrices, down, across), dtype)
    tensors = {NAME: whole[..., :rows, :columns].contiguous(), f"{NAME}_scale_inv": scales}
    expected = by_transformers(whole, scales)[..., :rows, :columns]
    written = assert_decodes_to(saved(tmp_path / "source", FP8, tensors), {NAME: expected})
    assert written[NAME].dtype == torch.bfloat16


def test_deepseek_v4_agrees_with_transformers(tmp_path):
    pairs = {
        "layers.0.attn.wkv": (fp8_codes((128, 256)), (1, 2)),
        "layers.0.ffn.experts.0.w1": (random_bytes((70, 80)).view(torch.int8), (70, 5)),
    }
    tensors, expected = {}, {}
    for module, (codes, grid) in pairs.items():
        scales = block_scales(grid, torch.float8_e8m0fnu)
        tensors |= {f"{module}.weight": codes, f"{module}.scale": scales}
        expected[f"{module}.weight"] = by_transformers(codes, scales)
    assert_decodes_to(saved(tmp_path / "source", FP8 | {"expert_dtype": "fp4"}, tensors), expected)


def test_gpt_oss_agrees_with_transformers(tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    blocks, scales = random_bytes((3, 50, 3, 16)), random_bytes((3, 50, 3), 2, 253)
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    expected = convert_moe_packed_tensors(blocks, scales).transpose(1, 2)  # Back to as stored.
    source = saved(tmp_path / "source", {"quant_method": "mxfp4"}, tensors)
    assert_decodes_to(source, {f"{name}_blocks": expected})


@pytest.mark.parametrize(
    ("preset", "form", "changes", "grid", "dtype"),
    [
        ("W4A16", "pack-quantized", {"group_size": 32}, (70, 8), torch.bfloat16),
        ("W4A16", "pack-quantized", {}, (70, 2), torch.float16),
        ("W4A16", "pack-quantized", {"num_bits": 8, "group_size": 64}, (70, 4), torch.bfloat16),
        ("W8A8", "int-quantized", {}, (70, 1), torch.bfloat16),
        ("W4A8", "int-quantized", {"group_size": 128}, (70, 2), torch.float32),
        ("FP8", "float-quantized", {}, (1,), torch.float32),
        ("FP8_DYNAMIC", "float-quantized", {}, (70, 1), torch.bfloat16),
        ("FP8_BLOCK", "float-quantized", {"block_structure": [32, 96]}, (3, 3), torch.float32),
        ("MXFP4A16", "mxfp4-pack-quantized", {}, (70, 8), torch.bfloat16),
        ("MXFP8A16", "mxfp8-quantized", {}, (70, 8), torch.bfloat16),
    ],
)
def test_compressed_tensors_agrees_with_its_library(preset, form, changes, grid, dtype, tmp_path):
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    compressor = compressors.BaseCompressor.get_value_from_registry(form)
    scales = block_scales(grid, dtype)
    if "MX" in preset:
        scales = scales.log2().floor().exp2()
    weight = (0.01 * 4 ** (scheme.weights.num_bits / 4) * torch.randn(70, 256)).to(dtype)
    stored = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=form)
    tensors = {NAME.removesuffix("weight") + part: v.contiguous() for part, v in stored.items()}
    source = saved(tmp_path / "source", config.model_dump(mode="json"), tensors)
    if dtype == torch.float16:  # Or else the library rounds to F16 before we round to BF16.
        stored["weight_scale"] = scales.float()
    expected = compressor.decompress(stored, scheme)["weight"]
    assert expected.unique().numel() > 15
    assert_decodes_to(source, {NAME: expected})


@pytest.mark.parametrize(
    ("preset", "changes", "grid"),
    [
        ("W4A16_ASYM", {"group_size": 32}, (70, 8)),
        ("W4A16_ASYM", {"num_bits": 3}, (70, 2)),
        ("W4A16", {"num_bits": 2, "group_size": 16}, (70, 16)),
        ("W8A16", {"strategy": "channel", "group_size": None}, (70, 1)),
        ("NVFP4A16", {}, (70, 16)),
    ],
)
def test_what_no_codec_repacks_agrees_with_compressed_tensors(preset, changes, grid, tmp_path):
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    form, half = "pack-quantized", 2 ** (scheme.weights.num_bits - 1)
    state = {"weight": torch.randn(70, 256), "weight_scale": (1 + torch.rand(grid)) / half}
    if "ASYM" in preset:
        state["weight_zero_point"] = torch.randint(-half, half, grid, dtype=torch.int8)
    if "NVFP4" in preset:  # With a power of two, the order of the library's roundings is moot.
        form, state["weight_global_scale"] = "nvfp4-pack-quantized", torch.tensor([0.25])
    compressor = compressors.BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=form)
    tensors = {NAME.removesuffix("weight") + part: v.contiguous() for part, v in stored.items()}
    source = saved(tmp_path / "source", config.model_dump(mode="json"), tensors)
    expected = compressor.decompress(stored, scheme)["weight"]
    assert expected.unique().numel() > 15
    assert_decodes_to(source, {NAME: expected})


def spell_out_overrides(config):
    block, defaults = config["quantization"], {"group_size": 64, "mode": "affine"}
    block |= {path: defaults | own for path, own in block.items() if isinstance(own, dict)}


def mixed(path, _module):
    overrides = {
        "q_proj": {"bits": 2, "group_size": 32, "mode": "affine"},
        "k_proj": {"bits": 5, "group_size": 128, "mode": "affine"},
        "v_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
        "o_proj": False,
        "gate_proj": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        "up_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        "lm_head": {"bits": 8},
    }
    return overrides.get(path.rpartition(".")[2], True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"q_group_size": 32, "dtype": "float16"},
        {"q_group_size": 32, "dtype": "float32"},
        {"q_mode": "mxfp4"},
        {"q_mode": "mxfp8"},
        {"q_mode": "nvfp4"},
        {"quant_predicate": "mixed_3_6"},
        {"q_bits": 3, "q_group_size": 32, "quant_predicate": mixed},
    ],
    ids=lambda options: " ".join(getattr(v, "__name__", str(v)) for v in options.values()),
)
def test_a_folder_of_mlx_lm_agrees_with_mx_dequantize(options, tmp_path):
    required = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    plain = generate(tmp_path / "plain", layers=1, experts=3, **required)
    source = tmp_path / "source"
    with mx.stream(mx.cpu):
        mlx_lm.convert(str(plain), str(source), quantize=True, **options)
    oracle = shutil.copytree(source, tmp_path / "oracle")
    edit_json(oracle / "config.json", spell_out_overrides)
    assert_decodes_to(source, dict(decoded_by_mlx(oracle)))
