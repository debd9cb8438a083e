"""Tiny models of the published recipes' families, and logits with none of streamq's code."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from generate_checkpoint import write_tokenizer
from oracles import decoded_by_mlx, load_in_torch, mlx_logits, mx, torch, transformers
from safetensors.numpy import load_file, save_file
from support import quantized_sources

FAMILIES = ("nemotron_h", "step3p5", "deepseek_v4")
# More than 128, or DeepSeek-V4's heavy compressors would have no effect on the logits.
_LONG = np.random.default_rng(0).integers(2, 200, (1, 132))
_SHORT = _LONG[:, :24]
_LINEAR_FP8 = re.compile(r"(attn\.w\w+|indexer\.wq_b|experts\.(\d+\.)?w\d)\.weight$")
_KEPT_IN_FLOAT32 = re.compile(r"hc_|attn_sink|\.ape$|gate\.bias$")


@dataclass(frozen=True)
class Tiny:
    family: str
    folder: Path
    model: torch.nn.Module  # In float32, with exactly the folder's values.

    def reference_logits(self):
        return _torch_logits(self.family, self.model)

    def runtime_logits(self, output):
        if self.family != "deepseek_v4":
            return mlx_logits(output, _SHORT)
        model = pytest.importorskip("mlx_vlm.utils").load_model(output)
        model.set_dtype(mx.float32)
        tokens = mx.array(_LONG)
        # An mxfp or nvfp embedding decodes to BF16, which this model's residuals would then keep.
        embedded = model.get_input_embeddings(tokens).inputs_embeds.astype(mx.float32)
        # With no cache, mlx-vlm lets tokens see compressed entries from their future.
        return np.array(model(tokens, cache=model.make_cache(), inputs_embeds=embedded).logits)

    def decoded_logits(self, output):
        """From transformers, with every weight replaced by the output's, as MLX decodes it."""
        model = copy.deepcopy(self.model)
        state = {name: t for name, t in model.state_dict().items() if not _is_vision(name)}
        for tensor in state.values():
            tensor.fill_(np.nan if tensor.is_floating_point() else 10**6)
        for name, values in decoded_by_mlx(output):
            if not name.startswith("mtp."):
                _put(self.family, state, name, values)
        assert not [name for name, tensor in state.items() if not tensor.max() < 10**6]
        return _torch_logits(self.family, model)


def tiny(family, folder, form="published", **changes):
    """Saves a random model. `changes` are config keys, in the published spelling.

    The forms: `published` has the vendor's names and config, and a prediction block; `saved` and
    `fused` are what save_pretrained writes with and without save_original_format; `native` is
    DeepSeek-V4 as published, in FP8, FP4 and BF16.
    """
    config = {"model_type": family, "vocab_size": 256, "hidden_size": 128}
    config |= CONFIGS[family](changes.get("num_hidden_layers", 4)) | changes
    model = _random_model(config)
    model.save_pretrained(folder, save_original_format=form != "fused")
    write_tokenizer(folder, config["vocab_size"])
    if form in ("published", "native"):
        tensors = _PUBLISHERS[family](load_file(folder / "model.safetensors"), config)
        _overwrite(folder, tensors, config | {"torch_dtype": "float32"})
    if form == "native":
        model = _make_native(folder, tensors, config)
    return Tiny(family, folder, model)


def _nemotron_config(_layers):
    return {
        "hybrid_override_pattern": "ME*E",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 192,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 192,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
        "mtp_hybrid_override_pattern": "*E",
    }


def _step_config(layers):
    full = [layer % 4 == 0 for layer in range(layers + 1)]  # The lists cover the prediction layer.
    return {
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 2,
        "num_attention_groups": 2,
        "attention_other_setting": {"num_attention_heads": 4, "num_attention_groups": 2},
        "head_dim": 32,
        "intermediate_size": 192,
        "moe_layers_enum": ",".join(map(str, range(1, layers))),
        "moe_num_experts": 12,
        "moe_top_k": 3,
        "moe_intermediate_size": 128,
        "moe_router_scaling_factor": 2.0,
        "share_expert_dim": 64,
        "sliding_window": 8,
        "layer_types": ["full_attention" if each else "sliding_attention" for each in full],
        "rope_theta": [5000.0 if each else 300.0 for each in full],
        "partial_rotary_factors": [0.5 if each else 1.0 for each in full],
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 2.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
        "yarn_only_types": ["full_attention"],
        "swiglu_limits": [0.0] * (layers - 1) + [1.0, 0.0],
        "swiglu_limits_shared": [0.0] * (layers - 1) + [1.5, 0.0],
    }


def _deepseek_config(layers):
    return {
        "num_hidden_layers": layers,
        "compress_ratios": [0, 0, *[4, 128] * layers][: layers + 1],
        "num_hash_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 64,
        "o_lora_rank": 64,
        "o_groups": 2,
        "index_n_heads": 32,  # With few, scores tie at zero, and runtimes break ties differently.
        "index_head_dim": 32,
        "index_topk": 8,
        "sliding_window": 16,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 128,
        "swiglu_limit": 2.0,
        "max_position_embeddings": 256,
        "rope_theta": 700.0,
        "compress_rope_theta": 9000.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    }


def _random_model(config):
    torch.manual_seed(0)
    settings = copy.deepcopy(config)
    family = settings.pop("model_type")
    if family == "step3p5":  # Only the multimodal model has a head.
        vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        both = transformers.Step3p7Config(text_config=settings, vision_config=vision)
        model = transformers.Step3p7ForConditionalGeneration(both)
    else:
        own = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(own)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(tensor), config["n_routed_experts"]).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        elif "norm" in name:
            tensor.normal_(0 if family == "step3p5" else 1, 0.3)
        else:
            tensor.normal_(0, 0.1 if tensor.ndim > 1 or "correction" in name else 0.5)
    return model.eval()


def _publish_nemotron(tensors, config):
    """Gives it a prediction block: an attention layer and a layer of experts, with new values."""
    random, hidden = np.random.default_rng(1), config["hidden_size"]
    pattern = config["hybrid_override_pattern"]
    if not config["num_nextn_predict_layers"]:
        return tensors
    shapes = {f"{name}.weight": (hidden,) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    shapes["0.eh_proj.weight"] = (hidden, 2 * hidden)
    for number, kind in enumerate("*E"):
        prefix = f"backbone.layers.{pattern.index(kind)}."
        like = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        shapes |= {f"{number}.{name.removeprefix(prefix)}": t.shape for name, t in like.items()}
    return tensors | {
        f"mtp.layers.{name}": random.normal(0, 0.1, shape).astype(np.float32)
        for name, shape in sorted(shapes.items())
    }


def _publish_step(tensors, config):
    extra = f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"
    text = {name: tensor for name, tensor in tensors.items() if not _is_vision(name)}
    return text | {extra: tensors["lm_head.weight"]}


def _publish_deepseek(tensors, _config):
    renames = {
        r"^model\.": "",
        "^embed_tokens": "embed",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
    published = {_renamed(name, renames): tensor for name, tensor in tensors.items()}
    return published | {"mtp.0.e_proj.weight": tensors["head.weight"]}


def _make_native(folder, tensors, config):
    random, stored, exact = np.random.default_rng(0), {}, {}
    for name, tensor in sorted(tensors.items()):
        if _LINEAR_FP8.search(name):
            # The packer takes any name with "experts" for a routed one, in FP4.
            stem = "experts" if ".experts." in name else "linear"
            parts, exact[name] = quantized_sources.deepseek_v4(random, stem, tensor.shape)
            stored[name] = parts[stem]
            stored[name.removesuffix("weight") + "scale"] = parts[f"{stem}.scale"]
        else:
            kept = _KEPT_IN_FLOAT32.search(name) or tensor.dtype != np.float32
            stored[name] = tensor if kept else tensor.astype(ml_dtypes.bfloat16)
            exact[name] = stored[name].astype(tensor.dtype)
    _overwrite(folder, exact, config)
    model = copy.deepcopy(load_in_torch(folder))  # It may map the file that is replaced next.
    block = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    declared = {"torch_dtype": "bfloat16", "expert_dtype": "fp4", "quantization_config": block}
    _overwrite(folder, stored, config | declared)
    return model


def _overwrite(folder, tensors, config):
    (folder / "model.safetensors").unlink()
    save = quantized_sources.save if "quantization_config" in config else save_file
    save(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _torch_logits(family, model):
    tokens = torch.tensor(_LONG if family == "deepseek_v4" else _SHORT)
    with torch.no_grad():
        if family == "step3p5":
            return model.lm_head(model.model.language_model(tokens).last_hidden_state).numpy()
        return model(tokens).logits.numpy()


def _is_vision(name):
    return "vision_model" in name or "projector" in name


def _renamed(name, renames):
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _put(family, state, name, values):
    name = _renamed(name, _TO_TRANSFORMERS[family])
    if family == "step3p5" and "norm" in name:
        values = values - 1
    block, stacked, projection = name.removesuffix(".weight").partition(".switch_mlp.")
    if not stacked:
        place = state[name]
        values = values.reshape(place.shape) if re.search("conv1d|o_a_proj", name) else values
    elif (own := f"{block}.experts.{projection}") in state:
        place = state[own]
    else:
        place = state[f"{block}.experts.gate_up_proj"].chunk(2, dim=1)[projection == "up_proj"]
    assert place.shape == values.shape, name
    place.copy_(values)


CONFIGS = dict(zip(FAMILIES, (_nemotron_config, _step_config, _deepseek_config), strict=True))
_PUBLISHERS = dict(
    zip(FAMILIES, (_publish_nemotron, _publish_step, _publish_deepseek), strict=True)
)
# From the runtimes' names, one substitution after another.
_TO_TRANSFORMERS = {
    "nemotron_h": {"^backbone": "model", r"fc1\.": "up_proj.", r"fc2\.": "down_proj."},
    "step3p5": {
        "^model": "model.language_model",
        r"gate\.gate": "gate",
        "router_bias": "e_score_correction_bias",
        "share_expert": "shared_experts",
    },
    "deepseek_v4": {
        r"^language_model\.": "",
        r"hc_head\.": "hc_head.hc_",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_sink": "sinks",
        r"indexer\.(compressor\.)?": "compressor.indexer.",
        "weights_proj": "scorer.weights_proj",
        r"(compressor|indexer)\.norm": r"\1.kv_norm",
        r"\.ape$": ".position_bias",
        "q_norm": "q_a_norm",
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    },
}
