"""Outputs read back as the source's weights: each family's layouts, and other tools' files."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import recipe_families
import tiny_gguf_models
import tiny_moe_models
from compressed_oracle import decoded_tensors
from generate_checkpoint import generate
from oracles import decoded_by_mlx, mlx_lm, mx, torch
from safetensors.torch import load_file, save_file
from support.files import edit_json
from support.gguf_sources import decoded, gguf_ready, tensors_in
from support.read_back import assert_near, opened

import streamq
from streamq.models.roles import Role

pytest.importorskip("auto_round")

from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return tiny_gguf_models.write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


def up_projection(model):
    return next(weight for weight in model.weights if weight.spec.role is Role.MLP_UP)


@pytest.mark.parametrize("case", ["deepseek", "gemma4", "gpt-oss", "mixtral", "llama"])
def test_each_layout_is_undone(case, tokenizers, tmp_path):
    _, source = tiny_gguf_models.saved(tmp_path / "source", tokenizers, case, torch.bfloat16)
    jobs = {
        "mlx": {"bits": 16},
        "gguf": {"recipe": "BF16"},
        "compressed-tensors": {"bits": 16},
        "auto-round": {"bits": 16},
    }
    for to, options in jobs.items():
        streamq.quantize(source, tmp_path / to, to=to, method="rtn", **options)
        model, output = opened(source, tmp_path / to)
        assert not output.notes
        assert_near(model, output, 0)


def test_the_one_that_mlx_adds_to_norms_is_taken_off(tokenizers, tmp_path):
    _, source = tiny_moe_models.saved(tmp_path / "source", tokenizers / "bytes", "qwen")
    streamq.quantize(source, tmp_path / "mlx", bits=16, method="rtn")
    streamq.dequantize(tmp_path / "mlx", tmp_path / "plain")
    for pair in ((source, "mlx"), (tmp_path / "mlx", "mlx"), (tmp_path / "mlx", "plain")):
        assert_near(*opened(pair[0], tmp_path / pair[1]), 1e-6)


@pytest.mark.parametrize("family", recipe_families.FAMILIES)
def test_experts_and_names_as_transformers_saves_them(family, tmp_path):
    source = recipe_families.tiny(family, tmp_path / "source").folder
    fused = recipe_families.tiny(family, tmp_path / "fused", "fused").folder
    streamq.quantize(source, tmp_path / "mlx", bits=16, method="rtn")
    for output in (fused, tmp_path / "mlx"):
        assert_near(*opened(source, output), 1e-6)


def test_a_folder_of_mlx_lm(tmp_path):
    source = generate(tmp_path / "source", "llama", layers=1, dtype="F32")
    with mx.stream(mx.cpu):
        mlx_lm.convert(str(source), str(tmp_path / "out"), quantize=True)
    model, output = opened(source, tmp_path / "out")
    assert_near(model, output, 0.15)
    expected = dict(decoded_by_mlx(tmp_path / "out"))[f"{UP}.weight"]
    np.testing.assert_allclose(output(up_projection(model)), expected, atol=1e-7)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
def test_a_file_of_llama_quantize(tmp_path):
    source, plain, theirs = gguf_ready(tmp_path / "source", "llama"), "plain.gguf", "theirs.gguf"
    streamq.quantize(source, tmp_path / plain, recipe="BF16")
    command = ["llama-quantize", plain, theirs, "Q4_K_M", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    model, output = opened(source, tmp_path / theirs)
    assert_near(model, output, 0.1)
    expected = decoded(tensors_in(tmp_path / theirs)["blk.0.ffn_up.weight"])
    np.testing.assert_allclose(output(up_projection(model)), expected, atol=1e-7)


@pytest.mark.parametrize("recipe", ["NVFP4A16", "FP8_BLOCK"])
def test_values_are_those_of_compressed_tensors(recipe, tmp_path):
    source = generate(tmp_path / "source", "llama", layers=1)
    streamq.quantize(source, tmp_path / "out", to="compressed-tensors", recipe=recipe, method="rtn")
    model, output = opened(source, tmp_path / "out")
    expected = decoded_tensors(tmp_path / "out")
    for weight in model.weights:  # The library rounds to BF16, for NVFP4 more than once.
        wanted = expected[weight.stored.name].float()
        np.testing.assert_allclose(output(weight), wanted, rtol=2**-7)
    assert bool(output.notes) == ("A16" not in recipe)


def packed_by_auto_round(folder, form, bits, group_size, g_idx):
    """Packs one matrix in place, and gives the values that auto-round's own layer multiplies by."""
    tensors = load_file(file := next(folder.glob("*.safetensors")))
    linear = torch.nn.Linear(*tensors[f"{UP}.weight"].shape[::-1], bias=False)
    linear.weight.data = tensors.pop(f"{UP}.weight").float()
    rows, columns = linear.weight.shape
    groups = linear.weight.data.split(group_size if group_size > 0 else columns, dim=1)
    peaks = torch.stack([group.abs().amax(1) for group in groups], 1)
    torch.manual_seed(0)
    zeros = torch.randint(2 ** (bits - 1), 2 ** (bits - 1) + 2, peaks.shape).float()
    maker = qlinear_torch_zp if form == "auto_round:auto_gptq" else qlinear_torch
    layer = maker.QuantLinear(bits, group_size, columns, rows, bias=False, g_idx=g_idx)
    layer.device = "cpu"
    layer.pack(linear, peaks / (2 ** (bits - 1) - 2), zeros, None, "cpu")
    if form == "auto_round:gptqmodel":
        layer.g_idx = layer.g_idx.flip(0)
    save_file(tensors | {f"{UP}.{k}": v.contiguous() for k, v in layer.state_dict().items()}, file)
    block = {"quant_method": "auto-round", "packing_format": form, "bits": bits}
    block |= {"group_size": group_size}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=block))
    return layer.float()(torch.eye(columns)).T.numpy()


@pytest.mark.parametrize(
    "settings",
    [
        ("auto_round:auto_gptq", 4, 64, False),
        ("auto_round:auto_gptq", 3, 128, True),  # The last group is short.
        ("auto_round", 8, -1, False),
        ("auto_round:gptqmodel", 4, 32, True),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_integers_are_those_of_auto_round(settings, tmp_path):
    source = generate(tmp_path / "source", "llama", layers=1, hidden=192)
    folder = shutil.copytree(source, tmp_path / "out")
    expected = packed_by_auto_round(folder, *settings)
    model, output = opened(source, folder)
    np.testing.assert_array_equal(output(up_projection(model)), expected)
    assert_near(model, output, 0.9)
    with pytest.raises(streamq.InputError, match="quant_method is auto-round"):
        streamq.plan(folder)
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace(json.dumps(settings[0]), '"auto_round:awq"'))
    with pytest.raises(streamq.InputError, match="packing_format is auto_round:awq"):
        opened(source, folder)
