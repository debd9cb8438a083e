"""Holds a recipe's choice against one tensor, falling back where its codec does not fit."""

import math

from streamq.codecs.copy import COPY
from streamq.containers.dtypes import QUANTIZABLE
from streamq.recipes.recipe import Choice
from streamq.targets.target import Decision, TargetTensor


def decide(tensor: TargetTensor, choice: Choice) -> Decision:
    wanted, shape = choice.codec, tensor.shape
    if wanted == COPY:
        decoded = "; decoded to BF16" if tensor.weights[0].is_quantized else ""
        return Decision(tensor, COPY, choice.reason + decoded)
    if obstacle := obstacle_to_quantizing(tensor):
        return Decision(tensor, COPY, obstacle, is_fallback=choice.is_explicit)
    if wanted == tensor.source_codec:
        return Decision(tensor, wanted, f"{choice.reason}; repacked without loss")
    if shape[-1] % wanted.block == 0:
        return Decision(tensor, wanted, choice.reason)
    fitting = (codec for codec in wanted.smaller_blocks() if shape[-1] % codec.block == 0)
    reason = f"rows of {shape[-1]} do not divide into groups of {wanted.block}"
    return Decision(tensor, next(fitting, COPY), reason, is_fallback=True)


def obstacle_to_quantizing(tensor: TargetTensor) -> str | None:
    if len(tensor.weights[0].shape) < 2 or not math.prod(tensor.shape):
        return "not a matrix"
    if tensor.dtype not in QUANTIZABLE:
        return f"{tensor.dtype} is not a dtype that streamq quantizes"
    return tensor.refusal
