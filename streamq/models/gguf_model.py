"""A model in llama.cpp's terms, whether it came from a GGUF file or is on its way into one."""

import math
import re
from dataclasses import dataclass, field

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.gguf import ARCHITECTURE, stacked_experts
from streamq.containers.gguf_values import Value
from streamq.models.roles import Role
from streamq.models.weights import BARE_SPECS, Model, Weight

_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")
USUAL_NAMES = {
    Role.EMBEDDING: "token_embd",
    Role.HEAD: "output",
    Role.ATTENTION_O: "attn_output",
    Role.ROUTER: "ffn_gate_inp",
    Role.MIXER_IN: "ssm_in",
    Role.MIXER_OUT: "ssm_out",
    **{Role(f"attention_{x}"): f"attn_{x}" for x in "qkv"},
    **{
        Role(f"{kind}_{x}"): f"ffn_{x}{ending}"
        for ending, kind in (("", "mlp"), ("_exps", "expert"), ("_shexp", "shared"))
        for x in ("gate", "up", "down")
    },
}
_ROLES = {name: role for role, name in USUAL_NAMES.items()}
_ROLES |= {"per_layer_token_embd": Role.EMBEDDING, "ffn_gate_up_exps": Role.EXPERT_GATE}


@dataclass(frozen=True)
class GgufModel(Model):
    metadata: dict[str, Value] = field(default_factory=dict)
    as_build_9222: bool = False  # For a job that began with the choices of that llama-quantize.
    metadata_since_9222: dict[str, Value] = field(default_factory=dict)

    @property
    def architecture(self) -> str:
        return str(self.metadata[ARCHITECTURE].value)

    @property
    def family_name(self) -> str:
        return super().family_name or self.architecture

    def count(self, key: str) -> int:
        """One of the architecture's numbers, as in its first layer; 0 if there is none."""
        found = self.metadata.get(f"{self.architecture}.{key}")
        value = found.value if found else 0
        value = value[0] if value and isinstance(value, list) else value
        return value if type(value) is int else 0


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def read_gguf_model(checkpoint: Checkpoint) -> GgufModel:
    assert checkpoint.gguf_metadata
    weights = []
    for name, stored in checkpoint.tensors.items():
        spec, layer = BARE_SPECS[gguf_role(name, len(stored.shape))], layer_of(name)
        if experts := stacked_experts(name, stored.shape):
            shape = stored.shape[1:]
            weights += [
                Weight(spec, stored, shape, expert * math.prod(shape), layer, expert)
                for expert in range(experts)
            ]
        else:
            weights.append(Weight(spec, stored, stored.shape, layer=layer))
    return GgufModel(checkpoint, weights, {}, metadata=checkpoint.gguf_metadata)


def gguf_role(name: str, dimensions: int) -> Role:
    module, _, kind = _LAYER.sub("", name).rpartition(".")
    if kind == "bias":
        return Role.BIAS
    if "norm" in module:
        return Role.NORM
    if kind != "weight" or dimensions < 2:
        return Role.PARAMETER
    return _ROLES.get(module, Role.ATTENTION_OTHER if module.startswith("attn_") else Role.LINEAR)
