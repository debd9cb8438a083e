"""Chooses between the search and the reference rounding, and says why."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from streamq.errors import InputError
from streamq.models.config import text_model
from streamq.models.weights import Model
from streamq.planning.importance import (
    Importance,
    NoImportanceError,
    is_searchable,
    match_imatrix,
    plan_estimate,
)
from streamq.planning.order import Order
from streamq.planning.settings import AUTO, RTN, SEARCH, TUNE, Settings
from streamq.planning.tuning import Tuned
from streamq.recipes.number_sets import fold
from streamq.targets.target import Decision

# Where docs/reference/quality.md has measured that the estimate helps, on a real model.
_MEASURED_TYPES = ("granitemoe", "llama")
_ASKS_FOR = {"mse": SEARCH, "mse-all": SEARCH, SEARCH: SEARCH, RTN: RTN}


class Method(NamedTuple):
    name: str
    reason: str | None = None  # Why, where the user did not name it.


def method_asked_by(word: str) -> str | None:
    """Of a word in a recipe."""
    return _ASKS_FOR.get(word)


def choose_guidance(
    order: Order, model: Model, decisions: Sequence[Decision]
) -> tuple[Method, Importance]:
    settings = order.settings
    if settings.method == RTN and settings.imatrix and settings.to != "gguf":
        raise InputError(
            f"--method {RTN} takes no --imatrix for --to {settings.to}. Give --method {SEARCH}, "
            "or leave out --imatrix."
        )
    method = Method(settings.method)
    if method.name == AUTO:
        method = _usual_method(settings, model, decisions)
    if order.why_rtn and method.name != RTN:
        method = Method(RTN, order.why_rtn)
    settings = replace(settings, method=method.name)
    if order.imatrix:
        return method, match_imatrix(order.imatrix, settings, model, decisions)
    if method.name == RTN or settings.imatrix:
        return method, Importance()
    try:
        return method, plan_estimate(settings, model, decisions)
    except NoImportanceError as error:
        if order.settings.method != AUTO:
            raise
        return Method(RTN, f"a search needs importance, and {error.cause}"), Importance()


def guidance_beside(
    tuned: Tuned, order: Order, model: Model, decisions: Sequence[Decision]
) -> tuple[Method, Importance]:
    """What is not tuned is rounded as it would be in a job of its own."""
    rest = [decision for decision in decisions if decision.tensor.name not in tuned.tensors]
    settings, importance = order.settings, Importance()
    assert settings.tuning and not order.why_rtn
    notes = [f"{len(tuned.tensors):,} tensor(s) are tuned, in {settings.tuning.iters:,} steps."]
    warnings = []
    if any(map(is_searchable, rest)):
        untuned = order._replace(settings=replace(settings, method=AUTO))
        importance = choose_guidance(untuned, model, rest)[1]
    elif settings.imatrix:
        warnings.append("--imatrix guides nothing, since tuning measures importance itself.")
    for method in (SEARCH, RTN):
        if names := [
            d.tensor.name
            for d in rest
            if d.codec.quantizes
            and not d.is_repack
            and (method == SEARCH) == (d.tensor.name in importance.rows)
        ]:
            some = ", ".join(fold(names)[:3])
            notes.append(f"{len(names):,} tensor(s) are not tuned, and get {method}: {some}.")
    warnings += importance.warnings
    return Method(TUNE), dataclasses.replace(
        importance, notes=tuple(notes), warnings=tuple(warnings)
    )


def _usual_method(settings: Settings, model: Model, decisions: Sequence[Decision]) -> Method:
    if settings.imatrix:
        return Method(SEARCH)
    if not any(map(is_searchable, decisions)):
        return Method(RTN)
    for recipe in reversed(settings.recipes):
        for word in recipe.methods:
            if asked := method_asked_by(word):
                return Method(asked, f"the {recipe.dialect} recipe asks for {word}")
    encoded = [d for d in decisions if d.codec.quantizes and not d.is_repack]
    unmeasured = [d for d in encoded if not d.codec.search_is_default]
    if 2 * _weights(unmeasured) > _weights(encoded):
        return Method(RTN, f"no search has measured better for {unmeasured[0].codec.name}")
    if model.checkpoint.config is None:
        return Method(RTN, "a search needs --imatrix, or a source with a config to estimate it by")
    # Not by the family's name, which also covers model types that only share its layout.
    model_type = text_model(model.checkpoint.config).get("model_type")
    if settings.family is not None or model_type not in _MEASURED_TYPES:
        return Method(
            RTN,
            "a search without data has not been measured on this family. For less error, make an "
            f"--imatrix with `streamq calibrate`, or try --method {SEARCH}",
        )
    return Method(SEARCH, "it measures better on this family")


def _weights(decisions: Sequence[Decision]) -> int:
    return sum(math.prod(decision.tensor.shape) for decision in decisions)
