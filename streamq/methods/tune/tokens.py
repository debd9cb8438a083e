"""The tokens to tune on. They are part of a job's identity; the text's name and rest are not."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from streamq.errors import InputError
from streamq.forward.texts.text import BUILT_IN, Text
from streamq.models.weights import Model
from streamq.planning.settings import DRAWN_TEXT, TUNING_TEXT, Settings
from streamq.planning.updates import with_drawn_text

if TYPE_CHECKING:
    from streamq.forward.tokens import Sequences


def with_tokens(
    settings: Settings, model: Model, text: Text, earlier: Mapping[str, str]
) -> tuple[Settings, "Sequences"]:
    """A job that began with a text's first tokens keeps them, as does one that repeats it."""
    tuning = settings.tuning
    assert tuning
    known = earlier.get(TUNING_TEXT, tuning.checksum)  # The second is a manifest's, as a recipe.
    if known and DRAWN_TEXT not in earlier:
        first = text.first_sequences(model, tuning.tokens)
        if first and first.checksum == known:
            return replace(settings, tuning=replace(tuning, checksum=known)), first
    drawn = text.sequences(model, tuning.tokens)
    if text.is_built_in and tuning.checksum not in ("", drawn.checksum):
        raise InputError(
            f"The manifest's job was tuned on other tokens than those of {BUILT_IN}. Give its "
            "--text, or another --method."
        )
    settings = replace(settings, tuning=replace(tuning, checksum=drawn.checksum))
    return with_drawn_text(settings, not text.is_drawn_from_start(model, tuning.tokens)), drawn
