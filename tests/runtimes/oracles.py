"""Logits from transformers and from mlx-lm, with none of streamq's code in between."""

import json

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(1, 200, (1, 24))


def load_in_torch(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def torch_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def mlx_logits(folder, tokens=TOKENS):
    if json.loads((folder / "config.json").read_text())["model_type"] in ("glm5_next", "qwen4_exp"):
        return mlx_vlm_logits(folder, tokens)
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens)))


def mlx_vlm_logits(folder, tokens=TOKENS):
    from mlx_vlm.utils import load_model

    model = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model.language_model(mx.array(tokens)).logits)


def jang_logits(folder, tokens=TOKENS):
    model, _ = pytest.importorskip("jang_tools.loader").load_jang_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens)))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def decoded_by_mlx(folder):
    """(name, float32 values) for each tensor, by the config's own account of its codec."""
    block = json.loads((folder / "config.json").read_text()).get("quantization", {})
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in mx.load(str(file)).items()}
    for name in [name for name in tensors if not name.endswith((".scales", ".biases"))]:
        module, values = name.removesuffix(".weight"), tensors.pop(name)
        if f"{module}.scales" in tensors:
            own = block.get(module, block)
            scales, biases = tensors.pop(f"{module}.scales"), tensors.pop(f"{module}.biases", None)
            if biases is not None:
                scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
            values = mx.dequantize(values, scales, biases, **_parameters(own), dtype=mx.float32)
        yield name, torch.from_numpy(np.array(values.astype(mx.float32)))


def _parameters(block):
    return {key: block[key] for key in ("group_size", "bits", "mode")}


def put_decoded_weights(model, folder):
    """Overwrite every parameter of a transformers model with the output's."""
    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    for parameter in parameters.values():
        parameter.fill_(np.nan)
    for name, values in decoded_by_mlx(folder):
        name = name.replace("router.layer.", "router.")
        if model.config.model_type == "mixtral":
            name = name.replace("block_sparse_moe", "mlp")
        block, stacked, projection = name.removesuffix(".weight").partition(".switch_mlp.")
        if not stacked:
            parameters[name].copy_(values)
        elif projection == "down_proj":
            parameters[f"{block}.experts.down_proj"].copy_(values)
        else:
            gate, up = parameters[f"{block}.experts.gate_up_proj"].chunk(2, dim=1)
            (gate if projection == "gate_proj" else up).copy_(values)
    return model
