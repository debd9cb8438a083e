"""What a weight is for. Names are matched once, to roles; every later decision goes by role."""

import re
from enum import StrEnum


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


def conventional_role(name: str) -> Role:
    """The role that a name suggests, where no family says."""
    return next((role for pattern, role in _CONVENTIONS if pattern.search(name)), Role.LINEAR)
