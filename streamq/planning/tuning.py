"""Which matrices get tuned, and how that is set."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streamq import defaults
from streamq.codecs.chosen_codes import is_tunable
from streamq.codecs.packed import Packed
from streamq.errors import InputError
from streamq.families.recognition import recognize
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.planning.given_options import Options
from streamq.planning.settings import AUTO, SEARCH, TUNE, Settings, Tuning
from streamq.recipes.recipe import Recipe
from streamq.recipes.uniform import is_never_a_matrix
from streamq.targets.target import Decision

VERSION = 1  # Rises whenever tuning would choose other bytes on the same machine.
_USUAL = Tuning(defaults.ITERS, defaults.CALIBRATION_TOKENS, quantized_inputs=True)
_WITH_ITERS = "tuning "  # How an AutoRound recipe's method begins.

Place = tuple[object, ...]


class TunedMatrix(NamedTuple):
    weight: Weight
    codec: Packed
    numbers: range  # Of its pieces.


@dataclass(frozen=True)
class Tuned:
    model: Model  # As its family reads it, which is how it is run.
    tensors: frozenset[str]
    tokens: NDArray[np.int64] | None  # A plan without them is only good for comparing.


def with_tuning(settings: Settings, given: Options, earlier: Tuning | None) -> Settings:
    """`earlier` is from a manifest given as recipe."""
    # What recipes ask of tuning is stored with it, so it has no bearing on other jobs.
    recipes = tuple(replace(r, iters=None, quantized_inputs=None) for r in settings.recipes)
    has_text = given.text is not None
    method = TUNE if has_text and given.method in (None, AUTO) else settings.method
    if method != TUNE:
        if (given.text, given.iters, given.tokens) != (None, None, None):
            raise InputError(
                f"--text, --iters and --tokens are for tuning. Give --method {TUNE} and --text, "
                "or leave them out. For other methods, `streamq calibrate` makes an --imatrix."
            )
        return replace(settings, recipes=recipes)
    if not has_text:
        raise InputError(
            f"--method {TUNE} runs the model on text. Give --text FILE, or --method {SEARCH}."
        )
    tuning = _asked_by(settings.recipes, earlier or _USUAL)
    unsaid = (word for r in settings.recipes if r.iters is None for word in r.methods)
    is_lost = any(word.startswith(_WITH_ITERS) for word in unsaid)
    if is_lost and earlier is None and given.iters is None:
        raise InputError(
            "That manifest's job did not tune, so it lacks its recipe's iters and "
            "enable_quanted_input. Give the recipe itself, or --iters."
        )
    if tuning.iters == 0 and given.iters is None:
        raise InputError("The recipe says iters: 0. Give --iters to tune, or leave out --text.")
    tuning = replace(
        tuning,
        iters=tuning.iters if given.iters is None else given.iters,
        tokens=tuning.tokens if given.tokens is None else given.tokens,
    )
    return replace(settings, method=TUNE, recipes=recipes, tuning=tuning)


def asks_for_tuning(word: str) -> bool:
    return word == TUNE or word.startswith(_WITH_ITERS)


def _asked_by(recipes: Sequence[Recipe], tuning: Tuning) -> Tuning:
    for recipe in recipes:
        if recipe.iters is not None:
            tuning = replace(tuning, iters=recipe.iters)
        if recipe.quantized_inputs is not None:
            tuning = replace(tuning, quantized_inputs=recipe.quantized_inputs)
    return tuning


def place_of(weight: Weight) -> Place:
    """The same for the same matrix, however a target or a family reads the checkpoint."""
    return weight.stored.name, weight.start, weight.shape, weight.strides


def choose_tuned(
    settings: Settings,
    tokens: NDArray[np.int64] | None,
    model: Model,
    decisions: Sequence[Decision],
) -> Tuned:
    candidates = [d.tensor for d in decisions if is_tunable(d.codec) and not d.is_repack]
    if not candidates:
        raise InputError(
            f"--method {TUNE} covers affine, integer and MX codecs, and this job for --to "
            f"{settings.to} encodes nothing with one. Choose such a codec, or leave out --text "
            f"and give --method {SEARCH}, with an --imatrix from `streamq calibrate`."
        )
    cure = f"Leave out --text and --method {TUNE}."
    if model.checkpoint.config is None:
        raise InputError(f"{model.checkpoint.source.locate()} has no config to run by. {cure}")
    known = recognize(model.checkpoint, settings.family)
    places = {place_of(weight) for weight in known.weights if _is_linear_in_a_layer(weight)}
    names = frozenset(t.name for t in candidates if places.issuperset(map(place_of, t.weights)))
    if not names:
        raise InputError(
            f"--method {TUNE} covers the linear layers within numbered layers, and this job gives "
            f"none of them an affine, integer or MX codec. {cure}"
        )
    return Tuned(known, names, tokens)


def _is_linear_in_a_layer(weight: Weight) -> bool:
    role = weight.spec.role
    return (
        weight.layer is not None
        and len(weight.shape) == 2
        and not (weight.spec.view or is_never_a_matrix(role))
        and role not in (Role.ROUTER, Role.EMBEDDING)
    )


def by_layer(
    tuned: Tuned, pieces: Iterable[tuple[Decision, Weight, range]]
) -> dict[int, list[TunedMatrix]]:
    """In the order of the layers, and with the weights of `tuned.model`."""
    known = {place_of(weight): weight for weight in tuned.model.weights}
    layers = defaultdict(list)
    for decision, weight, numbers in pieces:
        if decision.tensor.name in tuned.tensors:
            own = known[place_of(weight)]
            codec = decision.codec.for_matrix(own.shape[-1], None)
            assert own.layer is not None and isinstance(codec, Packed)
            layers[own.layer].append(TunedMatrix(own, codec, numbers))
    return dict(sorted(layers.items()))
