"""Holds a recipe's choice against one tensor, falling back where its codec does not fit."""

import math

from msgspec.structs import replace

from streamq.codecs.copy import COPY
from streamq.containers.dtypes import QUANTIZABLE
from streamq.errors import InputError
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.recipe import Choice
from streamq.targets.target import Decision, Target


def decide(tensor: TargetTensor, choice: Choice, target: Target, model: Model) -> Decision:
    wanted, columns = target.own_codec(choice.codec, tensor), tensor.shape[-1:]
    if not target.holds(wanted):  # Before any fallback, which would hide the mistake.
        raise InputError(
            f"--to {target.name} cannot hold {wanted.name}, which {tensor.name} gets "
            f"({choice.reason}). Choose another codec or target."
        )
    if obstacle := obstacle_to_quantizing(tensor):
        codec = target.unquantizable_codec(tensor, model)
        if wanted not in (COPY, codec):
            return Decision(tensor, codec, obstacle, is_fallback=choice.is_explicit)
        wanted = codec
    elif columns[0] % wanted.block:
        fitting = (codec for codec in target.fallbacks(wanted) if columns[0] % codec.block == 0)
        reason = f"rows of {columns[0]} do not divide into groups of {wanted.block}"
        codec = target.own_codec(next(fitting, COPY), tensor)
        return Decision(tensor, codec, reason, is_fallback=True)
    decision = Decision(tensor, wanted, choice.reason)
    if decision.is_repack:
        return replace(decision, reason=f"{choice.reason}; repacked without loss")
    if wanted == COPY and tensor.weights[0].is_quantized:
        return replace(decision, reason=f"{choice.reason}; decoded to {tensor.dtype}")
    return decision


def obstacle_to_quantizing(tensor: TargetTensor) -> str | None:
    if len(tensor.weights[0].shape) < 2 or not math.prod(tensor.shape):
        return "not a matrix"
    if tensor.dtype not in QUANTIZABLE:
        return f"{tensor.dtype} is not a dtype that streamq quantizes"
    return tensor.refusal
