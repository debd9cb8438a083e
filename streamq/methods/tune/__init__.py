"""AutoRound's method: signed-gradient descent on rounding and clipping, block by block.

This file and tokens.py plan it, and stage.py keeps its results. The others do the arithmetic.
"""

from msgspec.structs import replace

from streamq import defaults
from streamq.codecs.chosen_codes import is_tunable
from streamq.engine.conversion import Conversion
from streamq.engine.stage import Stage
from streamq.errors import InputError
from streamq.families.recognition import recognize
from streamq.methods import notes_on_the_rest, round_the_rest
from streamq.methods.method import Inputs, Method, NothingToRoundError, without_tuning
from streamq.methods.search import with_searches
from streamq.methods.tune.stage import TunedRounding, TuningStage
from streamq.methods.tune.tokens import with_tokens
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.planning.decisions import Outline
from streamq.planning.options import Options
from streamq.planning.rounding import Rounding, key_of
from streamq.planning.settings import SEARCH, TUNE, WITH_ITERS, Settings, Tuning
from streamq.recipes.uniform import is_never_a_matrix
from streamq.targets.target import Decision

VERSION = 1  # Rises whenever tuning would choose other bytes on the same machine.
_USUAL = Tuning(defaults.ITERS, defaults.CALIBRATION_TOKENS, quantized_inputs=True)


class Tune(Method):
    def serves(self, decision: Decision) -> bool:
        return is_tunable(decision.codec) and not decision.is_repack

    def take_options(self, settings: Settings, given: Options) -> Settings:
        tuning = settings.tuning or _USUAL  # A manifest that is given as the recipe has its own.
        for recipe in settings.recipes:
            if recipe.iters is not None:
                tuning = replace(tuning, iters=recipe.iters)
            if recipe.quantized_inputs is not None:
                tuning = replace(tuning, quantized_inputs=recipe.quantized_inputs)
        unsaid = (word for r in settings.recipes if r.iters is None for word in r.methods)
        is_lost = any(word.startswith(WITH_ITERS) for word in unsaid)
        if is_lost and settings.tuning is None and given.iters is None:
            raise InputError(
                "That manifest's job did not tune, so it lacks its recipe's iters and "
                "enable_quanted_input. Give the recipe itself, or --iters."
            )
        if tuning.iters == 0 and given.iters is None:
            raise InputError(
                "The recipe says iters: 0. Give --iters to tune, or leave out --text and --method."
            )
        iters = tuning.iters if given.iters is None else given.iters
        tokens = tuning.tokens if given.tokens is None else given.tokens
        return replace(without_tuning(settings), tuning=replace(tuning, iters=iters, tokens=tokens))

    def plan(self, outline: Outline, inputs: Inputs) -> Rounding:
        settings, (model, tuned) = outline.settings, self._tuned_tensors(outline)
        tuning = settings.tuning
        assert tuning
        other, of_rest = round_the_rest(outline, tuned, inputs)
        settings = replace(settings, updates=other.settings.updates)
        tokens, warnings, of_text = None, list[str](), list[str]()
        if text := inputs.text:  # It is read once all that can be refused without it has been.
            settings, (tokens, warnings) = with_tokens(settings, model, text, inputs.earlier)
            of_text = text.notes
        note = f"{len(tuned):,} tensor(s) are tuned, in {tuning.iters:,} steps."
        rounding = TunedRounding(
            settings,
            other.importance,
            {**other.versions, "tuning": VERSION},
            driver_bytes=other.driver_bytes,
            tuned=tuned,
            notes=(
                note,
                *of_text,
                *notes_on_the_rest(outline, tuned, other, "are not tuned, and get"),
            ),
            warnings=(*warnings, *of_rest),
            model=model,
            tokens=tokens,
        )
        return with_searches(rounding, outline.decisions)  # Tuning starts from the search.

    def stages(self, work: Conversion) -> list[Stage]:
        return [*super().stages(work), TuningStage(work)]

    def _tuned_tensors(self, outline: Outline) -> tuple[Model, frozenset[str]]:
        """With the model as its family reads it, which is how it is run."""
        settings, checkpoint = outline.settings, outline.model.checkpoint
        if not (candidates := [d.tensor for d in outline.decisions if self.serves(d)]):
            raise NothingToRoundError(
                f"--method {TUNE} covers affine, integer and MX codecs, and this job for --to "
                f"{settings.to} encodes nothing with one. Choose such a codec, or leave out --text "
                f"and give --method {SEARCH}, with an --imatrix from `streamq calibrate`."
            )
        cure = f"Leave out --text and --method {TUNE}."
        if checkpoint.config is None:
            raise InputError(f"{checkpoint.source.locate()} has no config to run by. {cure}")
        model = recognize(checkpoint, settings.family)
        keys = {key_of(weight) for weight in model.weights if _is_linear_in_a_layer(weight)}
        names = frozenset(t.name for t in candidates if keys.issuperset(map(key_of, t.weights)))
        if not names:
            raise NothingToRoundError(
                f"--method {TUNE} covers the linear layers within numbered layers, and this job "
                f"gives none of them an affine, integer or MX codec. {cure}"
            )
        return model, names


def _is_linear_in_a_layer(weight: Weight) -> bool:
    role = weight.spec.role
    return (
        weight.layer is not None
        and len(weight.shape) == 2
        and not (weight.spec.view or is_never_a_matrix(role))
        and role not in (Role.ROUTER, Role.EMBEDDING)
    )


METHOD = Tune()
