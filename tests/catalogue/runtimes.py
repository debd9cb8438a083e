"""Gives a folder or a file to its real runtime. Whatever is missing or left over raises."""

import io
import json
import math
import re
import subprocess
from contextlib import redirect_stderr

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

# Of over 128 tokens, so that it passes every shrunken window, and DeepSeek-V4's compression.
PROMPT = (
    "The river moved 1234 times, and x_1 >= 0x1F: so we'll see if a quick brown fox jumps over "
    "the lazy dog. Pack my box with five dozen liquor jugs; how vexingly daft zebras jump!"
)


class LoadError(Exception):
    pass


class NoSuchModelError(LoadError):
    """The runtime has no such architecture, so it would not load the source either."""


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def tokens_of(folder):
    return np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids])


def reference_logits(folder, tokens):
    """From transformers, which has Kimi-K2 as DeepSeek-V3, and Step-3.5 only within Step-3.7.

    It lacks Kimi-K3, whose checkpoint mlx-lm loads as it is.
    """
    given = config_in(folder)
    if given["model_type"] == "kimi_k3":
        model, _ = mlx_lm.utils.load_model(folder)
        model.set_dtype(mx.float32)
        return np.array(model(mx.array(tokens)))
    if given["model_type"] == "kimi_k2":
        config = transformers.DeepseekV3Config(**given | {"model_type": "deepseek_v3"})
        return _logits(_load(transformers.DeepseekV3ForCausalLM, folder, config), tokens)
    if given["model_type"] not in ("step3p5", "step3p7") or "text_config" in given:
        return transformers_logits(folder, tokens)
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Step3p7Config(
        text_config=given | {"model_type": "step3p5"}, vision_config=tower
    )
    model = _load(transformers.Step3p7ForConditionalGeneration, folder, config, "vision|projector")
    with torch.no_grad():
        states = model.model.language_model(torch.tensor(tokens)).last_hidden_state
        return model.lm_head(states).numpy()


def transformers_logits(folder, tokens):
    given = config_in(folder)
    [name] = given["architectures"]
    kind = getattr(transformers, name.replace("KimiK25", "Kimi_K25"), None)
    if not kind or given["model_type"] not in transformers.CONFIG_MAPPING:
        raise NoSuchModelError(name)
    config = kind.config_class.from_pretrained(folder)
    if given.get("time_step_limit") == [0, 1e308]:  # It overflows there, in the source too.
        config.time_step_limit = (0.0, math.inf)
    return _logits(_load(kind, folder, config), tokens)


def _logits(model, tokens):
    with torch.no_grad(), _without_progress_bars():
        return model(torch.tensor(tokens)).logits.float().numpy()


def _without_progress_bars():
    return redirect_stderr(io.StringIO())


def _load(kind, folder, config, absent="^$"):
    with _without_progress_bars():
        model, report = kind.from_pretrained(
            folder, config=config, dtype=torch.float32, device_map="cpu", output_loading_info=True
        )
    layers = config.get_text_config().num_hidden_layers
    # It skips prediction layers by their number in the full-sized model.
    numbers = {
        name: re.match(r"model\.(\w+\.)?layers\.(\d+)", name) for name in report["unexpected_keys"]
    }
    faults = {
        "missing": [name for name in report["missing_keys"] if not re.search(absent, name)],
        "left over": [name for name, own in numbers.items() if not own or int(own[2]) < layers],
        "of another shape": [name for name, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        if names:
            raise LoadError(f"{len(names)} tensors are {fault}, such as {min(names)}")
    return model


def mlx_lm_logits(folder, tokens):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens)).astype(mx.float32))


def mlx_vlm_logits(folder, tokens):
    from mlx_vlm.utils import load_model

    model = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens), cache=model.make_cache()).logits.astype(mx.float32))


def llama_cpp_logits(file, tokens):
    results = file.with_suffix(".results")
    command = ["llama-results", "-m", file, "-p", PROMPT, "-o", results, "-c", "256", "-t", "1"]
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    done = subprocess.run([*command, *exact], capture_output=True, errors="replace", timeout=600)
    if done.returncode:
        raise LoadError(done.stderr[-400:])
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    if found["tokens"].ravel().tolist() != tokens.ravel().tolist():
        raise LoadError("it cuts the prompt into other tokens")
    return found["logits"].reshape(*tokens.shape, -1)


def vllm_error(found):
    """None, or what `load_weights` made of a folder."""
    if found["loads"]:
        return None
    rejected = [f"it rejects {name}: {why}" for name, why in found["rejected"].items()]
    return LoadError(found["unbuilt"] or (rejected or [f"{found['unloaded'][0]} is unfilled"])[0])
