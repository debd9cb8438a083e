"""A recipe as plain data, whichever dialect it was read from. Manifests store it in this form.

It names no file, so renaming or reformatting a recipe does not change a job.
"""

from typing import Any, NamedTuple

import msgspec

from streamq.codecs.codec import Codec
from streamq.models.roles import Role

BUDGET = "budget"  # The dialect of the recipe that --size or --bpw comes to.


class Rule(msgspec.Struct, frozen=True, omit_defaults=True):
    """It selects the weights that every one of its given fields matches."""

    codec: str
    roles: tuple[Role, ...] = ()
    patterns: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # Whole names, with number sets such as {0-3,7}.
    layers: str | None = None
    regex: str | None = None  # Searched for in the output's names, as llama-quantize does.
    is_output: bool = False  # The head, or the embedding where that is tied.
    exact_only: bool = False  # AutoRound: its `tensors` are never tried as regular expressions.

    def selector(self) -> str:
        fields = {
            "role": self.roles,
            "name": self.patterns,
            "layers": self.layers and [self.layers],
            "regex": self.regex and [self.regex],
        }
        parts = [f"{key} {' or '.join(values)}" for key, values in fields.items() if values]
        parts += ["by whole name"] * bool(self.tensors) + ["the output"] * self.is_output
        return ", ".join(parts) or "every tensor"


class Preset(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    group_size: int | None = None
    expert_floors: bool = True
    pure: bool = False
    with_importance: bool = False


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """A later rule wins over an earlier one, any rule over the preset, and that over `default`."""

    dialect: str
    rules: tuple[Rule, ...] = ()
    preset: Preset | None = None
    default: str | None = None
    target: str | None = None  # The one to use when --to is not given.
    methods: tuple[str, ...] = ()  # Ways of rounding that it asks for.
    notes: tuple[str, ...] = ()  # What of the file is not followed.
    sections: dict[str, Any] = {}  # For the dialect's own target to carry over.
    blocks: tuple[str, ...] = ()  # AutoRound: `default` is for names that begin with one of these.
    iters: int | None = None  # This and the next are for tuning, and are stored with its settings.
    quantized_inputs: bool | None = None


class Choice(NamedTuple):
    codec: Codec
    reason: str
    is_explicit: bool = False  # Whether to report it where the runtime cannot take it.
    in_full: str | None = None  # For --explain, where `reason` is shorter so that layers share it.


class BadRecipeError(Exception):
    """Its message is the cause and the cure. Whoever knows the file adds its name."""
