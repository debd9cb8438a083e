"""Notes and warnings about a recipe, and about a source that is quantized already."""

import math
from collections import Counter
from collections.abc import Iterator

from streamq import defaults
from streamq.codecs.codec import Codec
from streamq.codecs.ggml import GGML_CODECS
from streamq.models.roles import Role
from streamq.models.weights import TargetTensor
from streamq.planning.decisions import obstacle_to_quantizing
from streamq.planning.plan import Plan
from streamq.planning.settings import TUNE, WITH_ITERS, method_asked_by
from streamq.planning.unmatched import describe
from streamq.recipes.dialects import jang_config
from streamq.recipes.uniform import is_never_a_matrix
from streamq.targets import TARGETS

_MOST_NAMED = 3


def recipe_warnings(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    for recipe in settings.recipes:
        yield from recipe.notes
        asked = [word for word in recipe.methods if method_asked_by(word) != settings.method]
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


def _lossless(plan: Plan, tensor: TargetTensor) -> Codec | None:
    """The codec by which this target would repack the tensor, if it has one."""
    target, own = TARGETS[plan.settings.to], tensor.source_codec
    if not own:
        return None
    codecs = (target.own_codec(target.kept_codec(own), tensor), *GGML_CODECS.values())
    return next((c for c in codecs if target.holds(c) and c.keeps_codes_of(own)), None)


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
    of_target = TARGETS[plan.settings.to].notes(plan.decisions, plan.settings.request())
    return [*notes, *plan.rounding.notes, *of_target]
