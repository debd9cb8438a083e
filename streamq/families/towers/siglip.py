"""SigLIP, with the projector of Gemma 3 or of Idefics3 and SmolVLM."""

import math

from msgspec.structs import replace

from streamq.checkpoints.cuts import Formula
from streamq.families.towers.tower import Tower

WRAPPERS = ("gemma3", "idefics3", "smolvlm")
DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_channels": 3}
RENAMES = {
    "vision_tower.vision_model.": "vision_tower.vision_model.",
    "vision_tower.": "vision_tower.vision_model.",
    "vision_model.": "vision_model.",
    "multi_modal_projector.": "multi_modal_projector.",
    "connector.": "connector.",
}
# transformers' own, for the keys that a config leaves out.
_SIZES = {"image_size": 224, "intermediate_size": 3072, "num_hidden_layers": 12}
_GEMMA = _SIZES | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_IDEFICS = _SIZES | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


def describe(tower: Tower) -> None:
    is_gemma = tower.outer.values["model_type"] == "gemma3"
    for key, usual in (_GEMMA if is_gemma else _IDEFICS).items():
        tower.config.values.setdefault(key, usual)
    _encoder(tower, "vision_tower.vision_model" if is_gemma else "vision_model")
    (_gemma if is_gemma else _idefics)(tower)


def _encoder(tower: Tower, root: str) -> None:
    count = tower.config.count
    size, width, patch = count("hidden_size"), count("intermediate_size"), count("patch_size")
    tower.require("hidden_act", "gelu")
    tower.patches(f"{root}.embeddings.patch_embedding", size, 3, patch, patch)
    places = (count("image_size") // patch) ** 2
    tower.tensor(
        f"{root}.embeddings.position_embedding.weight", "v.position_embd.weight", places, size
    )
    for number in tower.layers():
        layer, block = f"{root}.encoder.layers.{number}", f"v.blk.{number}"
        tower.norm(f"{layer}.layer_norm1", f"{block}.ln1", size)
        for part in ("q", "k", "v", "out"):
            tower.linear(f"{layer}.self_attn.{part}_proj", f"{block}.attn_{part}", size, size)
        tower.norm(f"{layer}.layer_norm2", f"{block}.ln2", size)
        tower.linear(f"{layer}.mlp.fc1", f"{block}.ffn_up", width, size)
        tower.linear(f"{layer}.mlp.fc2", f"{block}.ffn_down", size, width)
    tower.norm(f"{root}.post_layernorm", "v.post_ln", size)
    tower.skip(f"{root}.head.")
    tower.put(
        image_size=count("image_size"),
        patch_size=patch,
        embedding_length=size,
        feed_forward_length=width,
        block_count=len(tower.layers()),
    )


def _gemma(tower: Tower) -> None:
    config, root = tower.config, "multi_modal_projector"
    size, out = config.count("hidden_size"), tower.text.count("hidden_size")
    tower.tensor(f"{root}.mm_input_projection_weight", "mm.input_projection.weight", size, out)
    norm = tower.norm(f"{root}.mm_soft_emb_norm", "mm.soft_emb_norm", size, bias=False)
    tower.gguf["mm.soft_emb_norm.weight"] = [replace(norm, add=1.0, formula=Formula())]
    tower.needs_own_head = True
    if tower.for_gguf:
        tower.describe("gemma3", config.count("num_attention_heads"), config.real("layer_norm_eps"))
        tower.processor()
        tokens = math.isqrt(int(tower.outer.real("mm_tokens_per_image", default=256)))
        pooled = config.count("image_size") // config.count("patch_size") // max(1, tokens)
        if pooled != 4:  # llama.cpp's default.
            tower.put(projector__scale_factor=pooled)


def _idefics(tower: Tower) -> None:
    config, factor = tower.config, int(tower.outer.real("scale_factor", default=2))
    sizes = tower.text.count("hidden_size"), config.count("hidden_size") * factor**2
    tower.linear("connector.modality_projection.proj", "mm.model.fc", *sizes, bias=False)
    tower.in_mlx_lm = False
    tower.mlx_text_name = lambda name: f"language_model.{name.removeprefix('model.')}"
    if tower.for_gguf:
        tower.describe(
            "idefics3", config.count("num_attention_heads"), config.real("layer_norm_eps")
        )
        processor = tower.processor()
        edges = processor.values.get("size")
        edges = edges if isinstance(edges, dict) else {}
        longest = processor.real("longest_edge", edges, config.count("image_size"))
        tower.put(projector__scale_factor=factor, preproc_image_size=int(longest))
