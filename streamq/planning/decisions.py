"""Gives each output tensor its codec: the recipe's choice, or else a fallback that fits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.copy import COPY
from streamq.containers.dtypes import QUANTIZABLE
from streamq.errors import InputError
from streamq.models.weights import Model, TargetTensor
from streamq.planning import updates
from streamq.planning.selection import Selection
from streamq.planning.settings import WITH_TOWER, Settings
from streamq.planning.source_checks import with_true_scales
from streamq.recipes.recipe import Choice
from streamq.targets import TARGETS
from streamq.targets.target import Decision, SourceOptions, Target


class Outline(NamedTuple):
    """What is decided before the method is chosen and the files are laid out."""

    settings: Settings
    model: Model
    selection: Selection
    decisions: Sequence[Decision]


def read_model(checkpoint: Checkpoint, settings: Settings) -> Model:
    target = TARGETS[settings.to]
    if checkpoint.gguf_metadata and not target.reads_gguf:
        raise InputError(
            f"{checkpoint.source.locate()} is GGUF, from which streamq writes only GGUF. Use --to "
            "gguf, or start from the model's safetensors."
        )
    checkpoint = updates.with_offered_families(checkpoint, settings)
    checkpoint = with_true_scales(updates.with_offered_folders(checkpoint, settings), settings)
    given = SourceOptions(
        settings.family,
        settings.pre_tokenizer,
        settings.runtime,
        WITH_TOWER in settings.updates,
        updates.suits_vllm(settings),
        bool(settings.kv_cache),
        has_card=settings.card is not None,
    )
    model = target.read_model(checkpoint, given)
    if settings.pre_tokenizer is not None and model.config is None:
        raise InputError("A GGUF source keeps its own tokenizer. Leave out --pre-tokenizer.")
    if settings.family is not None and model.config is None:
        raise InputError("This job keeps the source's own names. Leave out --family.")
    return updates.for_llama_cpp(model, settings)


def make_outline(model: Model, settings: Settings) -> Outline:
    target = TARGETS[settings.to]
    if not any(weight.is_quantized for weight in model.weights):
        settings = replace(settings, repack=False)  # So that it equals the same job with --bits.
    settings = updates.without_idle(model, settings)
    tensors = target.arrange(model)
    selection = Selection(settings, model, tensors)
    choices = selection.choices
    decisions = [_decide(t, c, target, model) for t, c in zip(tensors, choices, strict=True)]
    decisions = target.with_measurable_inputs(model, _settle_groups(decisions, choices, target))
    return Outline(
        updates.without_idle_vllm(model, decisions, settings), model, selection, decisions
    )


def _decide(tensor: TargetTensor, choice: Choice, target: Target, model: Model) -> Decision:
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
    if not wanted.encodes:
        raise InputError(
            f"{tensor.name} gets {wanted.name} ({choice.reason}), which streamq can only copy from "
            "a source that has it. Choose another codec."
        )
    if wanted == COPY and tensor.weights[0].is_quantized:
        return replace(decision, reason=f"{choice.reason}; decoded to {tensor.dtype}")
    return decision


def obstacle_to_quantizing(tensor: TargetTensor) -> str | None:
    if len(tensor.weights[0].shape) < 2 or not math.prod(tensor.shape):
        return "not a matrix"
    if tensor.dtype not in QUANTIZABLE:
        return f"{tensor.dtype} is not a dtype that streamq quantizes"
    return tensor.refusal


def _settle_groups(
    decisions: Sequence[Decision], choices: Sequence[Choice], target: Target
) -> list[Decision]:
    """Tensors that the runtime joins into one get one codec, or the recipe is refused."""
    groups: dict[str, list[int]] = defaultdict(list)
    for index, decision in enumerate(decisions):
        name = target.codec_group(decision.tensor)
        if name and not obstacle_to_quantizing(decision.tensor):
            groups[name].append(index)
    settled = list(decisions)
    for name, members in groups.items():
        asked = {target.own_codec(choices[i].codec, decisions[i].tensor): i for i in members}
        if len(asked) > 1:
            first, second, *_ = (
                f"{decisions[i].tensor.name} gets {codec.name} ({choices[i].reason})"
                for codec, i in asked.items()
            )
            raise InputError(
                f"The runtime joins {name} into one tensor, so they need one codec, but {first} "
                f"and {second}. Give them all the same with --rule."
            )
        if len({decisions[i].codec for i in members}) > 1:
            # Some fell back. The furthest fallback fits them all.
            order = [*target.fallbacks(next(iter(asked))), COPY]
            fallen = (decisions[i] for i in members if decisions[i].is_fallback)
            last = max(fallen, key=lambda decision: order.index(decision.codec))
            reason = f"it is joined with a tensor whose {last.reason}"
            for index in members:
                if decisions[index].codec != last.codec:
                    settled[index] = Decision(decisions[index].tensor, last.codec, reason, True)
    return settled
