"""The pass itself: the probes enter, cross each layer and reach the head."""

from streamq.families.arithmetic.layer import ProbedLayer, State
from streamq.families.arithmetic.numerics import finite


def enter(outer: ProbedLayer) -> State:
    hidden = outer.look_up("embedding") * outer.spec.embedding_scale
    # Unless it is also the head, it has no inputs. Even weights would have its outliers clipped.
    outer.note("embedding", hidden)
    return {key: finite(own) for key, own in outer.spec.after_embedding(outer, hidden).items()}


def cross(layer: ProbedLayer, state: State) -> State:
    return {key: finite(own) for key, own in layer.spec.cross(layer, state).items()}


def leave(outer: ProbedLayer, state: State) -> State:
    final = outer.spec.before_final_norm(outer, state["hidden"])
    final = outer.norm("final_norm", final) if outer.spec.has_final_norm else final
    outer.note("head" if "head" in outer else "embedding", final)
    return {}
