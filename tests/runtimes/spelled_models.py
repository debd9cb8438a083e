"""Tiny checkpoints whose config.json is spelled by hand, and what transformers makes of it."""

import copy
import json
import shutil

import numpy as np
from oracles import torch, transformers
from safetensors.torch import save_file

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LONG_PROMPT = np.random.default_rng(0).integers(2, 200, (1, 48))


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def read_by_transformers(folder):
    return transformers.AutoConfig.from_pretrained(folder).get_text_config()


def spelled_model(folder, config, tokenizer=None):
    """Its weights are large enough that position matters."""
    write_config(folder, config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(read_by_transformers(folder))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*((1, 0.3) if "norm" in name else (0, 0.15)))
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if tokenizer:
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    return model.eval()


def random_rope(chance, pairs):
    """Keys of a config, in any spelling that transformers takes."""
    kind = chance.choice(["default", "linear", "dynamic", "llama3", "longrope", *["yarn"] * 5])
    inner, outer = {chance.choice(["type", "rope_type"]): kind}, {}

    def maybe(place, key, *values):
        if chance.random() < 0.4:
            place[key] = chance.choice(values)

    for place in (inner, outer):
        maybe(place, "rope_theta", 500.0, 20000, 1e6)
        if kind in ("llama3", "longrope", "yarn"):
            maybe(place, "original_max_position_embeddings", 128, 512, 2048)
    if "rope_type" in inner:
        maybe(inner, "type", kind, "linear")
    if kind != "default":
        inner["factor"] = chance.choice([1.0, 4, 32.0, *[None] * (kind in ("yarn", "longrope"))])
    if kind == "llama3":
        inner |= {"low_freq_factor": 1.0, "high_freq_factor": chance.choice([2.0, 4.0])}
    if kind == "longrope":
        inner["long_factor"] = [1 + pair / 2 for pair in range(pairs)]
        inner["short_factor"] = chance.choice([[1.0] * pairs, inner["long_factor"]])
    if kind == "yarn":
        maybe(inner, "attention_factor", None, 1.0, 0.8, 1.5)
        maybe(inner, "mscale", None, 0, 0.707, 1.0)
        maybe(inner, "mscale_all_dim", None, 0, 0.707, 1.0)
        maybe(inner, "beta_fast", None, 32, 8.0)
        maybe(inner, "beta_slow", None, 1, 2.0)
        maybe(inner, "truncate", True, True, False)
    key, other = chance.sample(["rope_scaling", "rope_parameters"], 2)
    older = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    maybe(outer, other, None, *[older] * (key == "rope_scaling"))
    return copy.deepcopy(outer | {key: inner})


def random_window(chance):
    choices = {
        "sliding_window": [None, 16, 16, 8192],
        "use_sliding_window": [False, True, True],
        "max_window_layers": [0, 1, 2],
        "layer_types": [
            None,
            ["sliding_attention", "full_attention"],
            ["sliding_attention"] * 2,
            ["full_attention"] * 2,
        ],
    }
    return {key: chance.choice(each) for key, each in choices.items() if chance.random() < 0.6}
