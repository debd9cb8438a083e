"""Pixtral, as Mistral 3 has it."""

import json

from msgspec.structs import replace

from streamq.containers.limits import JSON_ERRORS
from streamq.errors import InputError
from streamq.families.towers.tower import Tower
from streamq.models.config import activation_named
from streamq.models.roles import Role
from streamq.models.weights import BARE_SPECS, Weight

WRAPPERS = ("mistral3",)
DEFAULTS = {
    "hidden_act": "gelu",
    "hidden_size": 1024,
    "image_size": 1024,
    "intermediate_size": 4096,
    "model_type": "pixtral",
    "num_attention_heads": 16,
    "num_channels": 3,
    "num_hidden_layers": 24,
    "patch_size": 16,
}
RENAMES = {
    "vision_tower.": "vision_tower.vision_model.",
    "multi_modal_projector.": "multi_modal_projector.",
}
_ROOT, _EPSILON, _THETA = "vision_tower.vision_model", 1e-5, 1e4
_ROW_END = "[IMG_BREAK]"


def describe(tower: Tower) -> None:
    config, count = tower.config, tower.config.count
    size, width, patch = count("hidden_size"), count("intermediate_size"), count("patch_size")
    heads = count("num_attention_heads")
    if size % (4 * heads):
        raise InputError(f"its {heads} heads do not divide its width for a rope of two axes")
    config.values.setdefault("head_dim", size // heads)
    tower.patches(f"{_ROOT}.patch_conv", size, 3, patch, patch, bias=False)
    tower.norm(f"{_ROOT}.ln_pre", "v.pre_ln", size, bias=False)
    for number in tower.layers():
        layer, block = f"{_ROOT}.transformer.layers.{number}", f"v.blk.{number}"
        tower.norm(f"{layer}.attention_norm", f"{block}.ln1", size, bias=False)
        for part, name in zip("qkvo", ("attn_q", "attn_k", "attn_v", "attn_out"), strict=True):
            own = tower.linear(
                f"{layer}.attention.{part}_proj", f"{block}.{name}", size, size, False
            )
            if part in "qk":
                tower.gguf[f"{block}.{name}.weight"] = [own.with_paired_rows(size // heads)]
        tower.norm(f"{layer}.ffn_norm", f"{block}.ln2", size, bias=False)
        for part, shape in {
            "gate": (width, size),
            "up": (width, size),
            "down": (size, width),
        }.items():
            tower.linear(f"{layer}.feed_forward.{part}_proj", f"{block}.ffn_{part}", *shape, False)
    merged = _projector(tower, size)
    act = activation_named(config.values["hidden_act"])
    if act != "silu" and not tower.for_gguf:
        tower.warnings.append(
            f"mlx-vlm 0.8 ignores hidden_act = {act!s:.40} in the vision tower, so it sees images "
            "a little otherwise than the source does."
        )
    if tower.for_gguf:
        rope = config.values.get("rope_parameters")
        theta = config.real("rope_theta", rope if isinstance(rope, dict) else None, _THETA)
        if act not in ("gelu", "silu") or theta != _THETA:
            raise InputError("llama.cpp has another hidden_act or rope_theta for it")
        tower.describe("pixtral", heads, _EPSILON, str(act))
        tower.processor()
        tower.gguf["v.token_embd.img_break"] = [_embedding_of(tower, _ROW_END)]
        tower.put(
            image_size=count("image_size"),
            patch_size=patch,
            embedding_length=size,
            feed_forward_length=width,
            block_count=len(tower.layers()),
            spatial_merge_size=merged,
        )


def _projector(tower: Tower, size: int) -> int:
    root, out = "multi_modal_projector", tower.text.count("hidden_size")
    merged = int(tower.outer.real("spatial_merge_size", default=2))
    bias = bool(tower.outer.values.get("multimodal_projector_bias"))
    tower.norm(f"{root}.norm", "mm.input_norm", size, bias=False)
    name = f"{root}.patch_merger.merging_layer.weight"
    tower.tensor(name, "mm.patch_merger.weight", size, size * merged**2)
    tower.linear(f"{root}.linear_1", "mm.1", out, size, bias)
    tower.linear(f"{root}.linear_2", "mm.2", out, out, bias)
    return merged


def _embedding_of(tower: Tower, token: str) -> Weight:
    """llama.cpp ends each row of patches with it."""
    table = next(weight for weight in tower.model.weights if weight.spec.role is Role.EMBEDDING)
    try:
        data = tower.model.checkpoint.source.folder.read_whole("tokenizer.json")
        added = json.loads(data or b"")["added_tokens"]
        [number] = (entry["id"] for entry in added if entry["content"] == token)
        start = range(0, table.shape[0] * table.shape[1], table.shape[1])[number]
    except (*JSON_ERRORS, LookupError, TypeError, ValueError):
        raise InputError(f"tokenizer.json does not add the token {token}") from None
    spec = BARE_SPECS[Role.PARAMETER]
    return replace(table, spec=spec, shape=table.shape[1:], start=start, twin=None, is_copy=True)
