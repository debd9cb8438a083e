"""Puts an MLX folder's weights, decoded by MLX, back where transformers keeps them."""

import re

import numpy as np
from oracles import decoded_by_mlx

_EXPERT = re.compile(
    r"(.*?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(gate|up|down)_proj\.(weight|bias)"
)
_QWEN_SHIFTED = re.compile(r"(layernorm|[qk]_norm|model\.norm)\.weight$")


def text_weights(model):
    return {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in model.state_dict().items()
        if not re.search("vision|visual|projector", name)
    }


def with_decoded_weights(model, folder):
    """A weight that the folder lacks is left as NaN."""
    config, weights = model.config.get_text_config(), text_weights(model)
    for tensor in weights.values():
        tensor.fill_(np.nan)
    for stored, values in decoded_by_mlx(folder):
        if stored.startswith("vision_tower.") or "embed_vision" in stored:
            continue
        name = stored.removeprefix("language_model.")
        shifted = config.model_type.startswith("qwen3_5") and _QWEN_SHIFTED.search(name)
        place = _place(weights, name, config)
        assert place.shape == values.shape, name
        place.copy_(values - 1 if shifted else values)
    return model


def _place(weights, name, config):
    if match := _EXPERT.fullmatch(name):
        block, projection, kind = match.groups()
        stem = "down_proj" if projection == "down" else "gate_up_proj"
        fused = weights[f"{block}.experts.{stem}{'_bias' * (kind == 'bias')}"]
        if config.model_type == "gpt_oss":
            fused = fused.mT if kind == "weight" else fused
            gate, up = fused[:, ::2], fused[:, 1::2]
        else:
            gate, up = fused.chunk(2, dim=1)
        return {"gate": gate, "up": up, "down": fused}[projection]
    block, _, module = name.removesuffix(".weight").rpartition(".")
    if module in ("embed_q", "unembed_out"):
        heads = weights[f"{block}.kv_b_proj.weight"].unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return keys.mT if module == "embed_q" else values
    return weights[name].mT if module == "conv1d" else weights[name]
