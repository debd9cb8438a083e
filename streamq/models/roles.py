"""What a weight is for. Names are matched once, to roles; every later decision goes by role."""

import re
from enum import StrEnum

from streamq.containers.dtypes import Shape


class Role(StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    ATTENTION_Q = "attention_q"
    ATTENTION_K = "attention_k"
    ATTENTION_V = "attention_v"
    ATTENTION_O = "attention_o"
    MLP_GATE = "mlp_gate"
    MLP_UP = "mlp_up"
    MLP_DOWN = "mlp_down"
    EXPERT_GATE = "expert_gate"
    EXPERT_UP = "expert_up"
    EXPERT_DOWN = "expert_down"
    ATTENTION_OTHER = "attention_other"  # Low-rank factors, output gates, indexers, compressors.
    SHARED_GATE = "shared_gate"  # The three matrices of a shared expert.
    SHARED_UP = "shared_up"
    SHARED_DOWN = "shared_down"
    MIXER_IN = "mixer_in"  # Projections of a state-space or linear-attention layer.
    MIXER_OUT = "mixer_out"
    LINEAR = "linear"
    TOWER = "tower"  # A matrix of a vision, audio or VAE part, where the target keeps those.
    OUTER = "outer"  # A matrix outside the numbered layers, which no family describes.
    ROUTER = "router"
    NORM = "norm"
    BIAS = "bias"
    PARAMETER = "parameter"  # Whatever no runtime multiplies by as a matrix: convolutions, tables.


_CONVENTIONS = (
    (re.compile(r"(norm\w*|(^|\.)ln(_\w+|\d*))(\.weight)?$"), Role.NORM),
    (re.compile(r"bias$"), Role.BIAS),
    (re.compile(r"(^|\.)(gate|router(\.\w+)?|gate\.wg|shared_expert_gate)\.weight$"), Role.ROUTER),
    (re.compile(r"(^|\.)(embed\w*|wte|tok_embeddings|word_embeddings)\.weight$"), Role.EMBEDDING),
    (re.compile(r"(^|\.)(lm_)?head\.weight$"), Role.HEAD),
)
# It goes into configs as it is, where it also covers the names that transformers gives these parts.
TOWER = (
    r"(.*\.)?(\w*(vision|visual|audio|speech|image|video|projector)\w*"
    r"|(vit|vae|vpm|apm|mlp1|aligner|connector|resampler|merger|token2wav|code2wav)(_\w+)?)(\.|$)"
)
EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)(\.weight)?")
NUMBERED_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
SPELLED_OUT = {short: name for name, short in NUMBERED_NAMES.items()}
_TOWER = re.compile(TOWER)
_NUMBER = re.compile(r"\.([0-9]{1,9})\.")
_HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|output|output_layer|output_projection)$")
_TABLE = re.compile(
    r"(^|\.)(\w*emb\w*|wte|wpe|shared|\w*_bias|\w*table|codebook\w*)(\.(shard_)?\d+)?$"
)
_ROUTER = re.compile(r"(^|\.)(router(\.\w+)*|gate(\.\w+)?|shared_expert_gate|gating|wg)$")
_PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1", "gate_up_proj", "gate_and_up_proj"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2"), "down"),
}
_ATTENTION = {name: Role(f"attention_{x}") for x in "qkvo" for name in (f"{x}_proj", f"w{x}")}


def conventional_role(name: str) -> Role:
    """The role that a name suggests, where no family says."""
    return next((role for pattern, role in _CONVENTIONS if pattern.search(name)), Role.LINEAR)


def number_in(name: str) -> int | None:
    """The layer, whatever the list of layers is called."""
    match = _NUMBER.search(f".{name}")
    return int(match[1]) if match else None


def module_role(name: str, shape: Shape) -> Role:
    """The kind of PyTorch module that holds a tensor, in any architecture."""
    if (usual := conventional_role(name)) in (Role.NORM, Role.BIAS):
        return usual
    module = name.removesuffix(".weight")
    if len(shape) != 2 or module == name or re.search(r"conv\w*$", module):
        return Role.PARAMETER
    is_outer, is_tower = number_in(module) is None, _TOWER.match(module)
    if is_outer and not is_tower and _HEAD.search(module):
        return Role.HEAD
    if _TABLE.search(module) and not module.endswith(("proj", "projection")):
        return Role.EMBEDDING
    if _ROUTER.search(module):
        return Role.ROUTER
    if is_tower:
        return Role.TOWER
    return Role.OUTER if is_outer else _role_in_layer(module)


def _role_in_layer(module: str) -> Role:
    parent, _, last = module.rpartition(".")
    if re.search(r"(?<!linear_)(attn|attention)$", parent):
        return _ATTENTION.get(last, Role.ATTENTION_OTHER)
    if kind := _PROJECTIONS.get(last):
        if EXPERT.fullmatch(module):
            return Role(f"expert_{kind}")
        return Role(f"shared_{kind}" if ".share" in parent else f"mlp_{kind}")
    if last.startswith("in_proj") or last == "out_proj":
        return Role.MIXER_IN if last != "out_proj" else Role.MIXER_OUT
    return _ATTENTION.get(last, Role.LINEAR)
