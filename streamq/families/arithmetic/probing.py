"""The pass itself: the probes enter, cross each layer and reach the head."""

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.attention import grouped_attention, latent_attention
from streamq.families.arithmetic.feedforward import feedforward
from streamq.families.arithmetic.gemma import cross_gemma, layer_inputs
from streamq.families.arithmetic.layer import Layer, State
from streamq.families.arithmetic.mixers import delta_net, mamba
from streamq.families.arithmetic.numerics import finite
from streamq.families.arithmetic.streams import cross_streams, merged
from streamq.families.arithmetic.tokens import look_up

# By a weight that only such a layer has.
_MIXERS = {
    "attention_kv_a": latent_attention,
    "attention_o": grouped_attention,
    "mixer_qkv": delta_net,
    "mixer_in": mamba,
}


def enter(outer: Layer) -> State:
    hidden = look_up(outer, "embedding") * outer.settings.embedding_scale
    # Unless it is also the head, it has no inputs. Even weights would have its outliers clipped.
    outer.note("embedding", hidden)
    state = {"hidden": hidden}
    if "layer_input_embedding" in outer:
        state["inputs"] = layer_inputs(outer, hidden)
    if "head_mixing_fn" in outer:
        state["hidden"] = np.repeat(hidden[:, None], outer.weight("head_mixing_fn").shape[0], 1)
    return _finite(state)


def cross(layer: Layer, state: State) -> State:
    if "layer_scale" in layer:
        return _finite(cross_gemma(layer, state))
    if "mlp_mixing_fn" in layer:
        return _finite(cross_streams(layer, state))
    hidden, scale = state["hidden"], layer.settings.residual_scale
    mixer = next((mixer for key, mixer in _MIXERS.items() if key in layer), None)
    if mixer:
        hidden = hidden + scale * mixer(layer, _before(layer, "attention_norm", hidden))
    if "mlp_up" in layer or "router" in layer:
        hidden = hidden + scale * feedforward(layer, _before(layer, "mlp_norm", hidden))
    return _finite({"hidden": hidden})


def leave(outer: Layer, state: State) -> State:
    hidden = merged(outer, state["hidden"]) if "head_mixing_fn" in outer else state["hidden"]
    final = outer.norm("final_norm", hidden)
    outer.note("head" if "head" in outer else "embedding", final)
    return {}


def _before(layer: Layer, norm: str, hidden: Floats) -> Floats:
    """A layer that is a single block has a single norm."""
    return layer.norm("layer_norm" if "layer_norm" in layer else norm, hidden)


def _finite(state: State) -> State:
    return {name: finite(values) for name, values in state.items()}
