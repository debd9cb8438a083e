"""Applies a recipe to one tensor, falling back where its codec does not fit."""

import math

from streamq.codecs.copy import COPY
from streamq.containers.dtypes import QUANTIZABLE
from streamq.recipes.recipe import Recipe
from streamq.targets.target import Decision, TargetTensor


def decide(tensor: TargetTensor, recipe: Recipe) -> Decision:
    rule = recipe.rule_for(tensor.role)
    wanted, shape = rule.codec, tensor.shape
    if wanted == COPY:
        return Decision(tensor, COPY, rule.reason)
    if len(shape) < 2 or not math.prod(shape):
        return Decision(tensor, COPY, "not a matrix")
    if tensor.refusal:
        return Decision(tensor, COPY, tensor.refusal)
    if tensor.dtype not in QUANTIZABLE:
        return Decision(tensor, COPY, f"{tensor.dtype} is not a dtype that streamq quantizes")
    if shape[-1] % wanted.block == 0:
        return Decision(tensor, wanted, rule.reason)
    fitting = (codec for codec in wanted.smaller_blocks() if shape[-1] % codec.block == 0)
    reason = f"rows of {shape[-1]} do not divide into groups of {wanted.block}"
    return Decision(tensor, next(fitting, COPY), reason, is_fallback=True)
