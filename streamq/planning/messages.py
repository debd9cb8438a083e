"""Notes and warnings about a recipe, and about a source that is quantized already."""

import math
from collections import Counter
from collections.abc import Iterator

from streamq import defaults
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.packings.powers_of_two import has_other_scales
from streamq.codecs.codec import Codec
from streamq.codecs.ggml import GGML_CODECS
from streamq.models.gguf_model import GgufModel
from streamq.models.roles import Role
from streamq.models.weights import TargetTensor
from streamq.planning.decisions import obstacle_to_quantizing
from streamq.planning.plan import Plan
from streamq.planning.settings import GPTQ, TUNE, WITH_ITERS, method_asked_by
from streamq.planning.unmatched import describe
from streamq.recipes.dialects import jang_config
from streamq.recipes.uniform import is_never_a_matrix
from streamq.sizes import format_size
from streamq.targets import TARGETS

_MOST_NAMED = 3


def recipe_warnings(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    for recipe in settings.recipes:
        yield from recipe.notes
        asked = [word for word in recipe.methods if method_asked_by(word) != settings.method]
        if feedback := [word for word in asked if word.startswith(GPTQ)]:
            asked = [word for word in asked if word not in feedback]
            if settings.method != GPTQ:  # It takes hours, so no word alone selects it.
                yield (
                    f"The {recipe.dialect} recipe asks for {' and '.join(feedback)}, but this job "
                    f"runs as {settings.method}, and the output says so. For error feedback, give "
                    f"--method {GPTQ}."
                )
        if not settings.tuning and (tuning := next(filter(_asks_for_tuning, asked), None)):
            yield (
                f"The {recipe.dialect} recipe asks for {tuning}, but this job does not tune: it "
                f"runs as {settings.method}, and the output says so. To tune, give --text FILE."
            )
        if asked := [word for word in asked if not _asks_for_tuning(word)]:
            lack = "" if all(map(method_asked_by, asked)) else ", which streamq does not have"
            yield (
                f"The {recipe.dialect} recipe asks for {' and '.join(asked)}{lack}. It runs as "
                f"{settings.method}, and the output says so."
            )
    if unmatched := plan.selection.unmatched:
        count = sum(rule.count for rule in unmatched)
        more = ", and more; `plan --json` lists them all" * (len(unmatched) > _MOST_NAMED)
        named = "; ".join(map(describe, unmatched[:_MOST_NAMED]))
        yield f"{count:,} rule(s) or name(s) of the recipe match no tensor: {named}{more}."
    yield from plan.selection.overruled
    yield from _idle_bits(plan)
    yield from _foreign_sections(plan)
    yield from _wasteful_requantizing(plan)
    yield from growth_warnings(plan)
    yield from _older_metadata(plan)
    yield from plan.rounding.warnings


def _asks_for_tuning(word: str) -> bool:
    return word == TUNE or word.startswith(WITH_ITERS)


def folding_warnings(plan: Plan) -> list[str]:
    """What a plan loses when it is written as TOML."""
    names = sorted({name for recipe in plan.settings.recipes for name in recipe.sections})
    if not names or plan.settings.to != "jang":
        return []
    return [
        f"The JANG config's sections ({', '.join(names)}) do not fold into TOML. To keep them, "
        "give both: `--recipe jang_config.json --recipe mine.toml`."
    ]


def _idle_bits(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    # Beside a preset or a default, --bits was refused, or is what chose it.
    if settings.bits == defaults.BITS or any(r.preset or r.default for r in settings.recipes):
        return
    overruled = [
        len(history) > 1
        for decision, history in zip(plan.decisions, plan.selection.history, strict=True)
        if not obstacle_to_quantizing(tensor := decision.tensor)
        and not (tensor.role is Role.ROUTER or is_never_a_matrix(tensor.role))
    ]
    if overruled and all(overruled):
        yield (
            f"--bits {settings.bits} decides nothing, since rules give every quantizable tensor "
            "its codec. Leave it out, or change tensors with --rule."
        )


def _foreign_sections(plan: Plan) -> Iterator[str]:
    if plan.settings.to != "jang" or (config := plan.model.config) is None:
        return
    for recipe in plan.settings.recipes:
        if other := jang_config.other_family(recipe, config):
            yield (
                f"The JANG config's sections ({', '.join(recipe.sections)}) describe {other:.60}, "
                f"not {config.family.name}, so they do not carry over."
            )


def _wasteful_requantizing(plan: Plan) -> Iterator[str]:
    kinds: dict[tuple[str, str, Codec | None], list[str]] = {}
    for decision, output in zip(plan.decisions, plan.layout.tensors, strict=True):
        tensor = decision.tensor
        if not output.is_quantized or decision.is_repack or not tensor.weights[0].is_quantized:
            continue
        added = 8 * output.size - tensor.weights[0].source_bits * math.prod(tensor.shape)
        if added >= 0:
            harm = "adds both bytes and error" if added else "saves no bytes, and adds error"
            kinds.setdefault((decision.codec.name, harm, _lossless(plan, tensor)), []).append(
                tensor.name
            )
    for (codec, harm, lossless), names in kinds.items():
        cure = f" As {lossless.name} they are repacked without loss." if lossless else ""
        yield (
            f"{codec} {harm} to {len(names):,} tensor(s) that are quantized already, such as "
            f"{names[0]}.{cure}"
        )


def growth_warnings(plan: Plan) -> Iterator[str]:
    """Whoever asks for nothing to be quantized expects a larger model."""
    checkpoint, settings = plan.model.checkpoint, plan.settings
    is_default = settings.repack and not settings.recipes
    if not (is_default or any(decision.codec.quantizes for decision in plan.decisions)):
        return
    before = sum(tensor.size for tensor in (*checkpoint.tensors.values(), *checkpoint.unneeded))
    if (after := sum(tensor.size for tensor in plan.layout.tensors)) > before:
        repacked = sum(math.prod(d.tensor.shape) for d in plan.decisions if d.is_repack)
        encoded = (d for d in plan.decisions if d.codec.quantizes and not d.is_repack)
        is_lossless = repacked > sum(math.prod(d.tensor.shape) for d in encoded)
        cause = ", since the source's codes are repacked without loss" * is_lossless
        yield (
            f"The output is larger than the source: its weights take {format_size(after)}, against "
            f"{format_size(before)}{cause}. For a smaller one, give --size or fewer --bits."
        )


def _older_metadata(plan: Plan) -> Iterator[str]:
    model = plan.model
    if isinstance(model, GgufModel) and model.as_build_9222 and model.metadata_since_9222:
        yield (
            "This job follows one that an earlier streamq began, so it lacks the right "
            f"{' and '.join(model.metadata_since_9222)}. For that, run it with --restart, and "
            "without a manifest as its recipe."
        )


def _lossless(plan: Plan, tensor: TargetTensor) -> Codec | None:
    """The codec by which this target would repack the tensor, if it has one."""
    target, own = TARGETS[plan.settings.to], tensor.source_codec
    if not own:
        return None
    codecs = (target.own_codec(target.kept_codec(own), tensor), *GGML_CODECS.values())
    return next((c for c in codecs if target.holds(c) and c.keeps_codes_of(own)), None)


def _source_notes(plan: Plan) -> Iterator[str]:
    checkpoint = plan.model.checkpoint
    if odd := {w.stored.name for w in plan.model.weights if has_other_scales(w.stored)}:
        yield (
            f"{len(odd):,} FP8 tensor(s), such as {min(odd)}, have scales that are not powers of "
            "two, though the config says ue8m0, so the default does not repack FP8."
        )
    is_plain = not any(isinstance(tensor, PackedTensor) for tensor in checkpoint.tensors.values())
    if checkpoint.quant_method and is_plain:
        yield (
            f"The source's config declares {checkpoint.quant_method:.60} quantization, but its "
            "weights are not quantized. The output does not carry that declaration."
        )


def plan_notes(plan: Plan) -> list[str]:
    fates = Counter(
        f"repacked without loss as {decision.codec.name}"
        if decision.is_repack
        else f"decoded to {decision.codec.parts(decision.dtype, ())[0].dtype}"
        if not decision.codec.quantizes
        else f"decoded, and quantized again as {decision.codec.name}"
        for decision in plan.decisions
        if decision.tensor.weights[0].is_quantized
    )
    notes = [f"{n:,} tensor(s) of the quantized source: {fate}." for fate, n in fates.items()]
    notes += _source_notes(plan)
    target = TARGETS[plan.settings.to]
    return [
        *notes,
        *plan.rounding.notes,
        *target.notes(plan.decisions, plan.settings.request()),
        *target.runtime_notes(plan.model, plan.decisions),
    ]
