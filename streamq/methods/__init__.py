"""Which method a job gets. Each method is a module here, under the name that --method takes."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from msgspec.structs import replace

from streamq import defaults
from streamq.codecs import CODECS
from streamq.errors import InputError
from streamq.importance.matching import some, takes_importance
from streamq.methods.method import Inputs, Method, NeedsImportanceError, NoImportanceError
from streamq.models.roles import Role
from streamq.planning.decisions import Outline
from streamq.planning.options import Options
from streamq.planning.rounding import Rounding
from streamq.planning.settings import (
    AUTO,
    GPTQ,
    RTN,
    SEARCH,
    SECOND_SEARCH,
    SHARED_IMPORTANCE,
    TUNE,
    Settings,
    method_asked_by,
)
from streamq.planning.updates import without
from streamq.recipes.schemes import SCHEMES
from streamq.targets.target import Decision


def method_named(name: str) -> Method:
    method: Method = importlib.import_module(f"{__name__}.{name}").METHOD
    return method


def with_method_options(settings: Settings, given: Options) -> Settings:
    """Refuses, before the source is read, the options that the method has no use for."""
    if static := _asks_for_activation_scales(settings):
        if given.method not in (None, AUTO, GPTQ) and given.method in tuple(defaults.METHODS):
            raise InputError(
                f"{static} needs scales for activations, which only --method {GPTQ} measures. "
                "Leave out --method, or choose FP8_DYNAMIC or NVFP4A16 with no --kv-cache."
            )
        settings = replace(settings, method=GPTQ if given.method in (None, AUTO) else given.method)
    elif given.text is not None and given.method in (None, AUTO) and settings.method != GPTQ:
        settings = replace(settings, method=TUNE)
    is_named = settings.method in tuple(defaults.METHODS)
    return method_named(settings.method if is_named else RTN).take_options(settings, given)


def _asks_for_activation_scales(settings: Settings) -> str | None:
    """The preset, codec or option that does."""
    for recipe in settings.recipes:
        names = [recipe.default, *(rule.codec for rule in recipe.rules)]
        for name in [recipe.preset.name] if recipe.preset else filter(None, names):
            if (codec := CODECS.get(SCHEMES.get(name, name))) and codec.has_input_scale:
                return name
    return settings.kv_cache and "--kv-cache"


def choose_method(
    outline: Outline,
    inputs: Inputs,
    cap_needed: Callable[[Rounding], str | None] = lambda _: None,
) -> Rounding:
    """The method that was named, or else the first row of the table that can run.

    `cap_needed` gives the --memory that a rounding needs, if that is more than the user's.
    """
    settings, earlier = outline.settings, _default_of(inputs.earlier)

    def planned(name: str, reason: str | None) -> Rounding:
        own = without(settings, SECOND_SEARCH) if name == RTN else settings
        named = outline._replace(settings=replace(own, method=name))
        found = method_named(name).plan(named, inputs)
        _refuse_unguided(named, found, reason)
        notes = (f"The method is {name}: {reason}.",) * bool(reason) + found.notes
        return dataclasses.replace(found, notes=notes, warnings=inputs.warnings + found.warnings)

    if settings.method != AUTO:
        return planned(settings.method, None)
    name, reason = _default_method(outline)
    if name == RTN:
        return planned(name, reason)
    # The default may have changed since a job began, and its command must still serve.
    if earlier == RTN and (settings.to == "gguf" or not settings.imatrix) and not _needy(outline):
        return planned(RTN, "the output's job began with it. To search, add --restart")
    try:
        rounding = planned(name, reason)
    except NoImportanceError as error:
        return planned(RTN, f"a search needs importance, and {error.cause}")
    # A cap that serves rtn must serve a command that names no method.
    if not earlier and rounding.driver_bytes and (cap := cap_needed(rounding)):
        return planned(RTN, f"the search needs --memory {cap}")
    return rounding


def round_the_rest(
    outline: Outline, chosen: Container[str], inputs: Inputs
) -> tuple[Rounding, list[str]]:
    """With warnings. Tensors whose codes no stage chooses are rounded as in a job of their own."""
    settings, rest = outline.settings, [d for d in outline.decisions if d.tensor.name not in chosen]
    if not any(map(takes_importance, rest)):
        own = "tuning" if settings.tuning else "error feedback"
        idle = [f"--imatrix guides nothing, since {own} measures importance itself."]
        return Rounding(without(settings, SHARED_IMPORTANCE)), idle * bool(settings.imatrix)
    alone = outline._replace(settings=replace(settings, method=AUTO), decisions=rest)
    found = choose_method(alone, inputs._replace(text=None, warnings=()))
    versions = {name: v for name, v in found.versions.items() if not name.startswith("search")}
    return dataclasses.replace(found, versions=versions), list(found.warnings)


def notes_on_the_rest(
    outline: Outline, chosen: Container[str], rounding: Rounding, fate: str
) -> Iterator[str]:
    encoded = [
        d.tensor
        for d in outline.decisions
        if d.tensor.name not in chosen and d.codec.quantizes and not d.is_repack
    ]
    for method, is_guided in ((SEARCH, True), (RTN, False)):
        names = [t.name for t in encoded if rounding.importance.covers(t.weights[0]) == is_guided]
        if names:
            yield f"{len(names):,} tensor(s) {fate} {method}: {some(names)}."


def _needy(outline: Outline) -> list[Decision]:
    """Those that need importance. As in llama-quantize, an embedding or a head may go without."""
    return [
        d
        for d in outline.decisions
        if d.codec.needs_importance and not d.is_repack
        if d.tensor.role not in (Role.EMBEDDING, Role.HEAD)
    ]


def _refuse_unguided(outline: Outline, rounding: Rounding, reason: str | None) -> None:
    settings = outline.settings
    needy = (d for d in _needy(outline) if d.tensor.name not in rounding.tuned)
    unguided = [d for d in needy if not rounding.importance.covers(d.tensor.weights[0])]
    if not unguided or (settings.imatrix and not rounding.importance.tables):  # Only to compare.
        return
    if settings.imatrix:
        cause, cure = "the imatrix has no entry for them", "Give an imatrix that has"
    elif settings.method in (SEARCH, GPTQ):
        cause, cure = "the estimate does not cover them", "Give --imatrix"
    elif outline.model.checkpoint.config is None:
        cause, cure = "the source has no config.json to estimate it by", "Give --imatrix"
    elif reason:
        cause, cure = reason, "Mend that, give --imatrix"
    else:
        cause, cure = f"--method {RTN} estimates none", "Leave out --method, give --imatrix"
    raise NeedsImportanceError(
        f"{len(unguided):,} tensor(s) of {outline.model.checkpoint.source.locate()}, such as "
        f"{unguided[0].tensor.name}, get a type that needs importance ({unguided[0].codec.name}), "
        f"and have none: {cause}. {cure}, or give them Q2_K, IQ3_S or a wider type."
    )


def _default_of(identity: Mapping[str, str]) -> str | None:
    """The method of an earlier job; if a stage chose its codes, that of its other tensors."""
    if (method := identity.get("--method")) not in (TUNE, GPTQ):
        return method
    return SEARCH if {"the importance data", "the version of the estimate"} & {*identity} else RTN


def _default_method(outline: Outline) -> tuple[str, str | None]:
    """The first row that applies gives the method, and the reason to tell the user."""
    settings, config = outline.settings, outline.model.checkpoint.config
    if settings.imatrix:
        return SEARCH, None
    if not any(map(method_named(SEARCH).serves, outline.decisions)):
        return RTN, None
    for recipe in reversed(settings.recipes):
        for word in recipe.methods:
            if asked := method_asked_by(word):
                return asked, f"the {recipe.dialect} recipe asks for {word}"
    encoded = [d for d in outline.decisions if method_named(RTN).serves(d)]
    unmeasured = [d for d in encoded if not d.codec.search_is_default]
    if 2 * _weights(unmeasured) > _weights(encoded) and not _needy(outline):
        return RTN, f"no search has measured better for {unmeasured[0].codec.name}"
    if config is None:
        return RTN, "a search needs --imatrix, or a source with a config to estimate it by"
    return SEARCH, "it measures better than plain rounding"


def _weights(decisions: Sequence[Decision]) -> int:
    return sum(math.prod(decision.tensor.shape) for decision in decisions)
