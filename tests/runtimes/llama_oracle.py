"""llama.cpp's logits, and a GGUF file's weights put back in transformers, without streamq."""

import shutil
import subprocess

import numpy as np
import pytest
from decoded_models import text_weights
from oracles import relative_error, torch, torch_logits

gguf = pytest.importorskip("gguf")

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-results"), reason="needs llama.cpp")

PROMPT = "The river moved 1234 times, and x_1 >= 0x1F: so we'll see if a quick brown fox jumps."
_PERMUTED = ("llama", "mixtral", "granitemoe")
# Where the gguf package's table has no entry, or one for another family.
_NAMES = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
}


def llama_logits(file):
    """The prompt's tokens, and their logits."""
    results = file.with_name(f"{file.stem}-results.gguf")
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    command = ["llama-results", "-m", file, "-p", PROMPT, "-o", results, "-c", "256", "-t", "1"]
    done = subprocess.run([*command, *exact], capture_output=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    tokens = found["tokens"].reshape(1, -1).astype(np.int64)
    return tokens, found["logits"].reshape(*tokens.shape, -1)


def error_in_llama_cpp(file, model):
    tokens, logits = llama_logits(file)
    assert tokens.size > 24  # Well past the sliding windows.
    return relative_error(logits, torch_logits(model, tokens))


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def with_gguf_weights(model, file):
    """Overwrites every weight of the text model, and uses every tensor of the file."""
    config, reader = model.config.get_text_config(), gguf.GGUFReader(file)
    architecture = reader.get_field("general.architecture").contents()
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    table = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in reader.tensors
    }
    for name, place in text_weights(model).items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            values = _take(tensors, name, table, config)
            assert values.shape == place.shape, name
            place.copy_(values)
    assert set(tensors) <= {"rope_freqs.weight"}
    return model


def _take(tensors, name, table, config):
    layer, _, rest = name.removeprefix("model.layers.").partition(".")
    block = f"blk.{layer}."
    if rest in _NAMES:
        return tensors.pop(block + _NAMES[rest])
    if "experts" in rest.split("."):
        return _take_experts(tensors, block, rest, config.model_type == "gpt_oss")
    if "kv_b_proj" in rest:
        keys, values = (tensors.pop(f"{block}attn_{half}_b.weight") for half in "kv")
        return torch.cat([keys.mT, values], dim=1).flatten(0, 1)
    values = tensors.pop(table.get_name(name, try_suffixes=(".weight", ".bias")))
    if config.model_type in _PERMUTED and ("q_proj" in rest or "k_proj" in rest):
        size = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        return values.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
    return values


def _take_experts(tensors, block, name, is_gpt_oss):
    kind = "bias" if name.endswith("bias") else "weight"
    if "down_proj" in name:
        values = tensors.pop(f"{block}ffn_down_exps.{kind}")
    elif (values := tensors.pop(f"{block}ffn_gate_up_exps.{kind}", None)) is None:
        halves = [tensors.pop(f"{block}ffn_{half}_exps.{kind}") for half in ("gate", "up")]
        values = torch.stack(halves, dim=2 if is_gpt_oss else 1).flatten(1, 2)
    return values.mT if is_gpt_oss and kind == "weight" else values
