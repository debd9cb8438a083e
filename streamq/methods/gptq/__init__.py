"""Error feedback, as in GPTQ: each column's rounding error goes to those not yet rounded.

This file plans it, and stage.py runs model.py's pass, which hands each layer to drift.py or to
routing.py. The arithmetic is in hessian.py and rounding.py.
"""

import math

from msgspec.structs import replace

from streamq import defaults
from streamq.codecs.feedback import takes_feedback
from streamq.engine.conversion import Conversion
from streamq.engine.stage import Stage
from streamq.errors import InputError
from streamq.families.recognition import recognize
from streamq.importance.matching import some
from streamq.methods import notes_on_the_rest, round_the_rest
from streamq.methods.gptq.matrices import RunWeights
from streamq.methods.gptq.stage import FeedbackRounding, FeedbackStage
from streamq.methods.method import Inputs, Method, without_tuning
from streamq.methods.search import with_searches
from streamq.models.roles import Role
from streamq.planning.decisions import Outline
from streamq.planning.options import Options
from streamq.planning.rounding import Rounding
from streamq.planning.settings import GPTQ, SEARCH, TUNE, CalibrationTokens, Settings
from streamq.targets.target import Decision

VERSION = 1  # Rises whenever feedback would choose other bytes on the same machine.
_FEWEST_TOKENS = 2048  # Unless --tokens asks for fewer.


class Gptq(Method):
    def serves(self, decision: Decision) -> bool:
        return takes_feedback(decision.codec) and not decision.is_repack

    def take_options(self, settings: Settings, given: Options) -> Settings:
        if given.iters is not None:
            raise InputError(
                f"--iters is for --method {TUNE}. --method {GPTQ} goes through its --text once, so "
                "leave it out."
            )
        own = settings.calibration or CalibrationTokens(defaults.FEEDBACK_TOKENS)  # A manifest's.
        if given.tokens is not None:
            own = CalibrationTokens(given.tokens)
        return replace(without_tuning(settings), calibration=own)

    def plan(self, outline: Outline, inputs: Inputs) -> Rounding:
        settings, checkpoint = outline.settings, outline.model.checkpoint
        if checkpoint.config is None:
            raise InputError(
                f"--method {GPTQ} runs the model, and {checkpoint.source.locate()} has no "
                f"config.json to run it by. Give the model as safetensors, or --method {SEARCH}."
            )
        model = recognize(checkpoint, settings.family)
        weights = RunWeights(model, any(d.tensor.role is Role.HEAD for d in outline.decisions))
        chosen = frozenset(
            d.tensor.name
            for d in outline.decisions
            if self.serves(d) and all(map(weights.of, d.tensor.weights))
        )
        has_scales = settings.kv_cache or any(d.codec.has_input_scale for d in outline.decisions)
        if not chosen and not has_scales:
            raise InputError(
                f"--method {GPTQ} has nothing to round: this job encodes none of the linear layers "
                f"of {checkpoint.source.locate()} anew. Give --bits or a --recipe that does, or "
                "leave out --method."
            )
        other, warnings = round_the_rest(outline, chosen, inputs)
        warnings += _of_few_weights(outline, chosen)
        settings, tokens, notes = replace(settings, updates=other.settings.updates), None, []
        if text := inputs.text:  # It is read once all that can be refused without it has been.
            own = settings.calibration
            assert own
            drawn = text.sequences(model, own.tokens, least=_FEWEST_TOKENS)
            tokens, warnings = drawn.tokens, [*drawn.warnings, *warnings]
            if text.is_built_in and own.checksum not in ("", drawn.checksum):
                raise InputError(
                    f"The manifest's job ran on other tokens than those of {text.name}. To repeat "
                    "that job, give its --text; to run on this text, give --tokens."
                )
            settings = replace(settings, calibration=replace(own, checksum=drawn.checksum))
            note = f"{len(chosen):,} tensor(s) get error feedback, from {tokens.size:,} tokens"
            notes = [f"{note} of {text.name}.", *text.notes]
        rounding = FeedbackRounding(
            settings,
            other.importance,
            {**other.versions, "error feedback": VERSION},
            driver_bytes=other.driver_bytes,
            tuned=chosen,
            notes=(*notes, *notes_on_the_rest(outline, chosen, other, "get no feedback, but")),
            warnings=tuple(warnings),
            model=model,
            run_weights=weights,
            tokens=tokens,
        )
        return with_searches(rounding, outline.decisions)  # The search sets the scales.

    def stages(self, work: Conversion) -> list[Stage]:
        return [*super().stages(work), FeedbackStage(work)]


def _of_few_weights(outline: Outline, chosen: frozenset[str]) -> list[str]:
    """The pass takes as long all the same."""
    encoded = [d.tensor for d in outline.decisions if METHOD.serves(d)]
    left = [t for t in encoded if t.name not in chosen and t.role is not Role.EMBEDDING]
    if 2 * sum(math.prod(t.shape) for t in left) <= sum(math.prod(t.shape) for t in encoded):
        return []
    return [
        f"Most weights get no error feedback, since --to {outline.settings.to} holds them in "
        f"another form than the model runs them in: {some([t.name for t in left])}."
    ]


METHOD = Gptq()
