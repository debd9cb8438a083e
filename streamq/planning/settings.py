"""The options that decide the output's bytes. Memory, workers and paths are not among them."""

import json

import msgspec

from streamq.codecs import CODECS
from streamq.codecs.affine import GROUP_SIZES, WIDTHS
from streamq.containers.checksums import checksum
from streamq.errors import InputError
from streamq.recipes.recipe import Recipe
from streamq.targets import EMITTERS, TARGETS
from streamq.targets.target import Request

AUTO, RTN, SEARCH = METHODS = ("auto", "rtn", "search")  # A plan never has the first.


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    to: str
    bits: int
    group_size: int
    method: str
    shard_size: int  # With 0, a GGUF file is not split.
    repack: bool = False  # Whether a quantized source's own codes outrank `bits`.
    recipes: tuple[Recipe, ...] = ()  # A later one wins.
    family: str | None = None  # The text of the user's family file.
    emit: tuple[str, ...] = ()
    imatrix: str | None = None  # The checksum of its values.
    pre_tokenizer: str | None = None

    def check(self) -> None:
        """Settings may also come from a stranger's manifest."""
        sizes = [r.preset.group_size for r in self.recipes if r.preset and r.preset.group_size]
        codecs = [c for r in self.recipes for c in (r.default, *(rule.codec for rule in r.rules))]
        for option, values, allowed in (
            ("--to", [self.to], tuple(TARGETS)),
            ("--bits", [self.bits], (*WIDTHS, 16)),
            ("--group-size", [self.group_size, *sizes], GROUP_SIZES),
            ("--method", [self.method], METHODS),
            ("--emit", self.emit, tuple(EMITTERS)),
            ("The codec", filter(None, codecs), tuple(CODECS)),
        ):
            for value in values:
                if type(value) is not type(allowed[0]) or value not in allowed:
                    listed = ", ".join(map(str, allowed))
                    raise InputError(f"{option} {value!r} is not one of {listed}.")

    def request(self) -> Request:
        return Request(self.shard_size, self.as_note(), self.method, self.recipes)

    def as_note(self) -> str:
        """For the weight files' metadata, from where a lost manifest can be made again."""
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))

    def as_options(self) -> dict[str, str]:
        """Only those that apply, so that a new option leaves stored fingerprints as they are."""
        options = {
            "--to": self.to,
            "--bits": None if self.repack else str(self.bits),
            "--group-size": None if self.repack else str(self.group_size),
            "--method": self.method,
            "--shard-size": str(self.shard_size),
            "--emit": " ".join(self.emit),
            "--pre-tokenizer": self.pre_tokenizer,
            "the importance data": self.imatrix,
            "the recipe": self.recipes and checksum(msgspec.json.encode(self.recipes)),
            "the family file": self.family and checksum(self.family.encode()),
        }
        return {option: value for option, value in options.items() if value}
