"""The tower of Qwen3-VL and Qwen3.5."""

import math

from msgspec.structs import replace

from streamq.containers.gguf_values import booleans
from streamq.families.towers.tower import Tower
from streamq.models.config import text_model
from streamq.models.family import bad_setting

WRAPPERS = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4_exp")
DEFAULTS = {
    "depth": 27,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "in_channels": 3,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
RENAMES = {"visual.": "vision_tower."}
_EPSILON = 1e-6


def describe(tower: Tower) -> None:
    count = tower.config.count
    size, width, patch = count("hidden_size"), count("intermediate_size"), count("patch_size")
    tower.require("hidden_act", "gelu")
    both = tower.patches("vision_tower.patch_embed.proj", size, 3, 2, patch, patch)
    area = patch * patch
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        shape, strides = (size, 3, patch, patch), (6 * area, 2 * area, patch, 1)
        tower.gguf[name] = [replace(both, shape=shape, start=frame * area, strides=strides)]
    places = count("num_position_embeddings")
    tower.tensor("vision_tower.pos_embed.weight", "v.position_embd.weight", places, size)
    for number in (layers := tower.layers("depth")):
        layer, block = f"vision_tower.blocks.{number}", f"v.blk.{number}"
        tower.norm(f"{layer}.norm1", f"{block}.ln1", size)
        tower.linear(f"{layer}.attn.qkv", f"{block}.attn_qkv", 3 * size, size)
        tower.linear(f"{layer}.attn.proj", f"{block}.attn_out", size, size)
        tower.norm(f"{layer}.norm2", f"{block}.ln2", size)
        tower.linear(f"{layer}.mlp.linear_fc1", f"{block}.ffn_up", width, size)
        tower.linear(f"{layer}.mlp.linear_fc2", f"{block}.ffn_down", size, width)
    taps = _mergers(tower, layers)
    _spell_for_mlx_vlm(tower)
    if tower.for_gguf:
        tower.describe("qwen3vl_merger", count("num_heads"), _EPSILON)
        tower.processor()
        tower.keys["clip.vision.is_deepstack_layers"] = booleans(n in taps for n in layers)
        tower.put(
            image_size=math.isqrt(places) * patch,
            patch_size=patch,
            embedding_length=size,
            feed_forward_length=width,
            block_count=len(layers),
            spatial_merge_size=count("spatial_merge_size"),
        )


def _mergers(tower: Tower, layers: range) -> list[int]:
    """Returns the layers whose outputs also go to the language model's first layers."""
    config, out = tower.config, tower.text.count("hidden_size")
    size = config.count("hidden_size")
    merged = size * config.count("spatial_merge_size") ** 2
    tower.norm("vision_tower.merger.norm", "v.post_ln", size)
    tower.linear("vision_tower.merger.linear_fc1", "mm.0", merged, merged)
    tower.linear("vision_tower.merger.linear_fc2", "mm.2", out, merged)
    usual = [8, 16, 24] if "_vl" in tower.outer.values["model_type"] else []
    taps = config.values.setdefault("deepstack_visual_indexes", usual)
    if not isinstance(taps, list) or taps != [number for number in layers if number in taps]:
        raise bad_setting(config.path, "deepstack_visual_indexes", taps, "rising numbers of layers")
    for number, layer in enumerate(taps):
        merger, block = f"vision_tower.deepstack_merger_list.{number}", f"v.deepstack.{layer}"
        tower.norm(f"{merger}.norm", f"{block}.norm", merged)
        tower.linear(f"{merger}.linear_fc1", f"{block}.fc1", merged, merged)
        tower.linear(f"{merger}.linear_fc2", f"{block}.fc2", out, merged)
    config.values["out_hidden_size"] = out
    return taps


def _spell_for_mlx_vlm(tower: Tower) -> None:
    """It needs the sections of the rope, which on text alone make no difference."""
    model_type = tower.config.values["model_type"] = tower.outer.values["model_type"]
    if "_vl" in model_type:
        given = text_model(tower.outer.values)
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        sections = {"mrope_section": rope.get("mrope_section", [24, 20, 20])}
        scaling = tower.text.values["rope_scaling"] or {"rope_type": "default"}
        tower.mlx_text = {"rope_scaling": scaling | sections | {"mrope_interleaved": True}}
