"""MoonViT, the tower of Kimi-K2.5."""

from msgspec.structs import replace

from streamq.containers.gguf_values import u32
from streamq.errors import InputError
from streamq.families.towers.tower import Tower
from streamq.models.weights import Weight

WRAPPERS = ("kimi_k25",)
DEFAULTS = {
    "init_pos_emb_height": 64,
    "init_pos_emb_time": 4,
    "init_pos_emb_width": 64,
    "merge_kernel_size": [2, 2],
    "patch_size": 14,
    "projector_hidden_act": "gelu",
    "projector_ln_eps": 1e-5,
    "vt_hidden_size": 1152,
    "vt_intermediate_size": 4304,
    "vt_num_attention_heads": 16,
    "vt_num_hidden_layers": 27,
}
RENAMES = {
    "vision_tower.encoder.": "vision_tower.",
    "vision_tower.": "vision_tower.",
    "mm_projector.": "mm_projector.",
}
_FEWEST_PATCHES = 8


def describe(tower: Tower) -> None:
    config, count = tower.config, tower.config.count
    size, width, patch = count("vt_hidden_size"), count("vt_intermediate_size"), count("patch_size")
    heads, grid = count("vt_num_attention_heads"), count("init_pos_emb_height")
    if size % (4 * heads):
        raise InputError(f"its {heads} heads do not divide its width for a rope of two axes")
    tower.require("merge_kernel_size", [2, 2])
    tower.require("projector_hidden_act", "gelu")
    tower.patches("vision_tower.patch_embed.proj", size, 3, patch, patch)
    shape = grid, count("init_pos_emb_width"), size
    tower.tensor("vision_tower.patch_embed.pos_emb.weight", "v.position_embd.weight", *shape)
    for number in (layers := tower.layers("vt_num_hidden_layers")):
        layer, block = f"vision_tower.blocks.{number}", f"v.blk.{number}"
        tower.norm(f"{layer}.norm0", f"{block}.ln1", size)
        tower.linear(f"{layer}.wqkv", f"{block}.attn_qkv", 3 * size, size)
        tower.linear(f"{layer}.wo", f"{block}.attn_out", size, size)
        for kind in ("weight", "bias"):
            name = f"{block}.attn_qkv.{kind}"
            tower.gguf[name] = _by_axis(tower.gguf[name][0], heads)
            for part in ("wqkv", "wo"):
                tower.mlx[f"{layer}.attn.{part}.{kind}"] = tower.mlx.pop(f"{layer}.{part}.{kind}")
        tower.norm(f"{layer}.norm1", f"{block}.ln2", size)
        tower.linear(f"{layer}.mlp.fc0", f"{block}.ffn_up", width, size)
        tower.linear(f"{layer}.mlp.fc1", f"{block}.ffn_down", size, width)
    tower.norm("vision_tower.final_layernorm", "v.post_ln", size)
    tower.norm("mm_projector.pre_norm", "mm.input_norm", size)
    tower.linear("mm_projector.proj.0", "mm.1", 4 * size, 4 * size)
    tower.linear("mm_projector.proj.2", "mm.2", tower.text.count("hidden_size"), 4 * size)
    # mlx-vlm reads the sizes under other keys.
    config.values.update(
        depth=len(layers),
        embed_dim=size,
        hidden_size=size,
        intermediate_size=width,
        num_heads=heads,
    )
    if tower.for_gguf:
        tower.describe("kimik25", heads, config.real("projector_ln_eps"))
        most = int(tower.processor().real("in_patch_limit", default=16384))
        tower.put(
            image_size=grid * patch,
            patch_size=patch,
            embedding_length=size,
            feed_forward_length=width,
            block_count=len(layers),
            projector__scale_factor=2,
            image_min_pixels=_FEWEST_PATCHES * patch**2,
            image_max_pixels=most * patch**2,
        )
        for axis in ("height", "width", "time"):
            tower.keys[f"vision.pos_emb_{axis}"] = u32(min(count(f"init_pos_emb_{axis}"), 2**31))


def _by_axis(joined: Weight, heads: int) -> list[Weight]:
    """The rope's pairs alternate between the image's axes. llama.cpp has each axis's together."""
    rows, *rest = joined.shape
    size, width = rows // (3 * heads), rest[0] if rest else 1
    by_head, parts = (heads, 2, size // 4, 2, *rest), []
    for number, part in enumerate(joined.blocks(rows // 3, range(3))):
        steps = (size, 2, 4, 1) if number < 2 else (size, size // 2, 2, 1)  # Values stay in order.
        strides = (*(step * width for step in steps), *[1] * len(rest))
        parts.append(replace(part, by_head=by_head, strides=strides))
    return parts
