"""An MLX or JANG folder holds each weight as the family describes it, with experts stacked."""

import math

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.evaluation.outputs.places import Finder, MisfitError, Place, with_shape
from streamq.families.quirks import has_unshifted_norms
from streamq.models.family import ModelConfig
from streamq.models.weights import Weight


def mlx_finder(output: Checkpoint, config: ModelConfig) -> Finder:
    family = config.family
    tensors = {family.renamed(name): stored for name, stored in output.tensors.items()}
    is_shifted = not has_unshifted_norms(output)

    def find(weight: Weight) -> Place:
        spec, expert = weight.spec, weight.expert
        names = [
            family.renamed(family.mlx.prefix + config.name_of(name, weight.layer))
            for name in (spec.mlx_name, spec.jang or spec.mlx_name)
        ]
        if not (stored := tensors.get(names[0]) or tensors.get(names[1])):
            raise MisfitError(f"{names[0]} is missing")
        # Generic rules do not know how many experts there are.
        count = config.experts or max((expert or 0) + 1, *stored.shape[:1], 1)
        with_shape(stored, weight.shape if expert is None else (count, *weight.shape))
        held = Weight(spec, stored, weight.shape, (expert or 0) * math.prod(weight.shape))
        return Place((held,), weight.add - (0.0 if is_shifted else spec.add))

    return find
