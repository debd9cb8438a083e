"""The options that decide the output's bytes. Memory, workers and paths are not among them."""

import json

import msgspec

from streamq.errors import InputError
from streamq.recipes.recipe import Recipe
from streamq.recipes.uniform import uniform_recipe
from streamq.targets import TARGETS

METHODS = ("rtn",)


class Settings(msgspec.Struct, frozen=True):
    to: str
    bits: int
    group_size: int
    method: str
    shard_size: int

    def check(self) -> None:
        for option, value, allowed in (
            ("--to", self.to, tuple(TARGETS)),
            ("--method", self.method, METHODS),
        ):
            if value not in allowed:
                raise InputError(f"{option} {value!r} is not one of {', '.join(allowed)}.")
        self.recipe()

    def recipe(self) -> Recipe:
        return uniform_recipe(self.bits, self.group_size)

    def as_note(self) -> str:
        """For the weight files' metadata, from where a lost manifest can be made again."""
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))

    def as_options(self) -> dict[str, str]:
        fields = msgspec.structs.asdict(self)
        return {"--" + name.replace("_", "-"): str(value) for name, value in fields.items()}
