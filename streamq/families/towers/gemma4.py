"""Gemma 4's tower. Its audio tower is not kept."""

from msgspec.structs import replace

from streamq.checkpoints.cuts import Formula
from streamq.families.towers.tower import Tower, permuted

WRAPPERS = ("gemma4",)
DEFAULTS = {
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 16,
    "num_key_value_heads": 12,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "rms_norm_eps": 1e-6,
    "standardize": False,
    "use_clipped_linears": False,
}
RENAMES = {"vision_tower.": "vision_tower.", "embed_vision.": "embed_vision."}
_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_NOMINAL_SIZE = 224  # Of an image. The tower takes any.


def describe(tower: Tower) -> None:
    config, count = tower.config, tower.config.count
    size, patch, root = count("hidden_size"), count("patch_size"), "vision_tower.patch_embedder"
    tower.require("hidden_activation", "gelu")
    flat = tower.tensor(f"{root}.input_proj.weight", "v.patch_embd.weight", size, 3 * patch**2)
    tower.gguf["v.patch_embd.weight"] = [permuted(flat, (size, patch, patch, 3), (0, 3, 1, 2))]
    places = 2, count("position_embedding_size"), size
    tower.tensor(f"{root}.position_embedding_table", "v.position_embd.weight", *places)
    for number in tower.layers():
        _layer(tower, f"vision_tower.encoder.layers.{number}", f"v.blk.{number}")
    for name in ("std_bias", "std_scale") if config.values["standardize"] else ():
        tower.tensor(f"vision_tower.{name}", f"v.{name}", size)
    out = tower.text.count("hidden_size")
    tower.linear("embed_vision.embedding_projection", "mm.input_projection", out, size, bias=False)
    if tower.for_gguf:
        tower.require("num_key_value_heads", count("num_attention_heads"))
        tower.require("head_dim", size // count("num_attention_heads"))
        tower.require("pooling_kernel_size", 3)
        tower.describe("gemma4v", count("num_attention_heads"), config.real("rms_norm_eps"))
        tower.keys["clip.vision.projector_type"] = tower.keys.pop("clip.projector_type")
        tower.processor(mean=0, deviation=1)
        tower.put(
            image_size=_NOMINAL_SIZE,
            patch_size=patch,
            embedding_length=size,
            feed_forward_length=count("intermediate_size"),
            block_count=len(tower.layers()),
        )


def _layer(tower: Tower, layer: str, block: str) -> None:
    count = tower.config.count
    size, width, head = count("hidden_size"), count("intermediate_size"), count("head_dim")
    queries, keys = head * count("num_attention_heads"), head * count("num_key_value_heads")
    for name, own in _NORMS.items():
        tower.norm(f"{layer}.{name}", f"{block}.{own}", size, bias=False)
    for part in "qk":
        tower.norm(f"{layer}.self_attn.{part}_norm", f"{block}.attn_{part}_norm", head, bias=False)
    for name, own, shape in (
        ("self_attn.q", "attn_q", (queries, size)),
        ("self_attn.k", "attn_k", (keys, size)),
        ("self_attn.v", "attn_v", (keys, size)),
        ("self_attn.o", "attn_out", (size, queries)),
        ("mlp.gate", "ffn_gate", (width, size)),
        ("mlp.up", "ffn_up", (width, size)),
        ("mlp.down", "ffn_down", (size, width)),
    ):
        tower.linear(f"{layer}.{name}_proj.linear", f"{block}.{own}", *shape, bias=False)
        bounds = ("input_min", "input_max", "output_min", "output_max")
        for bound in bounds if tower.config.values["use_clipped_linears"] else ():
            scalar = tower.tensor(f"{layer}.{name}_proj.{bound}", f"{block}.{own}.{bound}")
            tower.gguf[f"{block}.{own}.{bound}"] = [replace(scalar, shape=(1,), formula=Formula())]
