"""Round to nearest, as each format's reference encoder does."""

from streamq.errors import InputError
from streamq.importance.matching import from_imatrix
from streamq.methods.method import Inputs, Method
from streamq.planning.decisions import Outline
from streamq.planning.rounding import Rounding
from streamq.planning.settings import RTN, SEARCH
from streamq.targets.target import Decision


class RoundToNearest(Method):
    def serves(self, decision: Decision) -> bool:
        return decision.codec.quantizes and not decision.is_repack

    def plan(self, outline: Outline, inputs: Inputs) -> Rounding:
        """Of the reference encoders, only llama.cpp's take an imatrix."""
        settings = outline.settings
        if settings.imatrix and settings.to != "gguf":
            raise InputError(
                f"--method {RTN} takes no --imatrix for --to {settings.to}. Give --method "
                f"{SEARCH}, or leave out --imatrix."
            )
        if inputs.imatrix:
            return from_imatrix(outline, inputs.imatrix, guides_tied_head=False)
        return Rounding(settings)


METHOD = RoundToNearest()
