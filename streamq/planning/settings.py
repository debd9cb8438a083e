"""The options that decide the output's bytes. Memory, workers and paths are not among them."""

import json
import shlex
from dataclasses import replace

import msgspec

from streamq import defaults, peer_words
from streamq.checkpoints.card import Card
from streamq.codecs import CODECS
from streamq.codecs.affine import GROUP_SIZES, WIDTHS
from streamq.containers.checksums import checksum
from streamq.errors import InputError
from streamq.recipes.presets import preset_named
from streamq.recipes.recipe import Recipe
from streamq.targets import EMITTERS, TARGETS
from streamq.targets.gguf.overrides import checked
from streamq.targets.target import ImatrixFile, Request

AUTO = "auto"  # A plan never has this method.
RTN, SEARCH, TUNE, GPTQ = "rtn", "search", "tune", "gptq"
_ASKS_FOR = {"mse": SEARCH, "mse-all": SEARCH, SEARCH: SEARCH, RTN: RTN}  # By a recipe's word.
WITH_ITERS = "tuning "  # How an AutoRound recipe's word begins.
_MOST_STEPS_OR_TOKENS = 2**24
RECIPE = "the recipe"  # A key of a job's identity.
TUNING_TEXT = "the text to tune on"  # Another.
CARD, IMATRIX_FILE = "the model's card", "the imatrix's file"  # Others, whose values are JSON.
OVERRIDES = "--override-kv"
# See updates.py. They are keys of a job's identity.
NEWER_LLAMA_CPP = "the choices of llama.cpp 1.0"
SHARED_IMPORTANCE = "the sharing of importance"
SUITED_TO_VLLM = "the changes for vLLM"
MODULE_FOLDERS = "the folders of sentence-transformers"
MORE_FAMILIES = "the newer families"
WITH_TOWER = "the vision tower"
LOW_BIT_BUDGETS = "the budget's choices below 3 bits"
DRAWN_TEXT = "the drawing from the whole text"
WITH_METADATA = "the description in the header"
SECOND_SEARCH = "the faster search"
_UPDATES = {
    NEWER_LLAMA_CPP,
    SHARED_IMPORTANCE,
    SUITED_TO_VLLM,
    MODULE_FOLDERS,
    MORE_FAMILIES,
    WITH_TOWER,
    LOW_BIT_BUDGETS,
    DRAWN_TEXT,
    WITH_METADATA,
    SECOND_SEARCH,
}


def _check_count(option: str, count: int, least: int) -> None:
    if type(count) is not int or not least <= count <= _MOST_STEPS_OR_TOKENS:
        raise InputError(
            f"{option} {count!r} is not a whole number from {least} to {_MOST_STEPS_OR_TOKENS:,}."
        )


class CalibrationTokens(msgspec.Struct, frozen=True):
    """What error feedback and activation scales are measured on."""

    tokens: int  # At most.
    checksum: str = ""

    def as_options(self) -> dict[str, str]:
        return {"--tokens": str(self.tokens), "the text to calibrate on": self.checksum}


class Tuning(msgspec.Struct, frozen=True):
    iters: int
    tokens: int  # At most.
    quantized_inputs: bool  # Whether a layer is tuned on the outputs of the quantized ones below.
    checksum: str = ""  # Of the tokens.

    def check(self) -> None:
        _check_count("--iters", self.iters, 1)
        _check_count("--tokens", self.tokens, 2)

    def as_options(self) -> dict[str, str]:
        return {
            "--iters": str(self.iters),
            "--tokens": str(self.tokens),
            "enable_quanted_input": str(self.quantized_inputs),
            TUNING_TEXT: self.checksum,
        }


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
    tuning: Tuning | None = None
    replace_non_finite: bool = False
    runtime: str | None = None
    updates: tuple[str, ...] = ()
    calibration: CalibrationTokens | None = None
    kv_cache: str | None = None
    card: Card | None = None
    imatrix_file: ImatrixFile | None = None
    overrides: tuple[str, ...] = ()  # Each is KEY=TYPE:VALUE.

    def check(self) -> None:
        """Settings may also come from a stranger's manifest."""
        sizes = [r.preset.group_size for r in self.recipes if r.preset and r.preset.group_size]
        codecs = [c for r in self.recipes for c in (r.default, *(rule.codec for rule in r.rules))]
        for option, values, allowed in (
            ("--to", [self.to], tuple(TARGETS)),
            ("--bits", [self.bits], (*WIDTHS, 16)),
            ("--group-size", [self.group_size, *sizes], GROUP_SIZES),
            ("--method", [self.method], (AUTO, *defaults.METHODS)),
            ("--emit", self.emit, tuple(EMITTERS)),
            ("The codec", filter(None, codecs), tuple(CODECS)),
        ):
            for value in values:
                if type(value) is not type(allowed[0]) or value not in allowed:
                    listed = ", ".join(map(str, allowed))
                    lead = _lead_for(option, str(value))
                    raise InputError(f"{option} {value!r} is not one of {listed}. {lead}".rstrip())
        if set(self.updates) - _UPDATES:
            raise InputError("That run's settings are from a newer streamq. Upgrade streamq.")
        if self.runtime is not None and self.runtime not in (own := TARGETS[self.to].runtimes):
            others = [name for name, each in TARGETS.items() if self.runtime in each.runtimes]
            cure = f"Give --runtime {' or '.join(own)}" if own else "Leave out --runtime"
            cure += f", or --to {' or '.join(others)}" if others else ""
            raise InputError(f"--to {self.to} has no --runtime {self.runtime!r}. {cure}.")
        if self.kv_cache not in (None, "fp8"):
            raise InputError(
                f"--kv-cache {self.kv_cache!r} is not fp8. Give that, or leave it out."
            )
        if self.kv_cache and self.to != "compressed-tensors":
            raise InputError(
                f"--kv-cache is for --to compressed-tensors, not {self.to}. Leave one out."
            )
        checked(self.overrides)
        if self.tuning:
            self.tuning.check()
        if self.calibration:
            _check_count("--tokens", self.calibration.tokens, 2)
        if self.calibration and self.replace_non_finite:
            raise InputError(
                f"--method {GPTQ} runs the source as it is, so it takes no --replace-non-finite. "
                "Run `streamq dequantize SRC MENDED --replace-non-finite`, and quantize MENDED."
            )
        if self.tuning and self.replace_non_finite:
            raise InputError(
                "Tuning runs the source as it is, so it takes no --replace-non-finite. Run "
                "`streamq dequantize SRC MENDED --replace-non-finite`, and tune MENDED."
            )

    def request(self) -> Request:
        request = Request(self.shard_size, self.as_note(), self.method, self.recipes)
        request = replace(request, runtime=self.runtime, kv_cache=self.kv_cache)
        request = replace(
            request, card=self.card, imatrix_file=self.imatrix_file, overrides=self.overrides
        )
        if own := self.tuning:
            return replace(request, iters=own.iters, quantized_inputs=own.quantized_inputs)
        return request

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
            "--runtime": self.runtime,
            "--pre-tokenizer": self.pre_tokenizer,
            "--kv-cache": self.kv_cache,
            "--replace-non-finite": "given" if self.replace_non_finite else None,
            "the importance data": self.imatrix,
            RECIPE: self.recipes and checksum(msgspec.json.encode(self.recipes)),
            "the family file": self.family and checksum(self.family.encode()),
            CARD: self.card and msgspec.json.encode(self.card).decode(),
            IMATRIX_FILE: self.imatrix_file and msgspec.json.encode(self.imatrix_file).decode(),
            OVERRIDES: " ".join(map(shlex.quote, self.overrides)),
            **dict.fromkeys(self.updates, "used"),
            **(self.tuning.as_options() if self.tuning else {}),
            **(self.calibration.as_options() if self.calibration else {}),
        }
        return {option: value for option, value in options.items() if value}


def _lead_for(option: str, word: str) -> str:
    if option == "--to":
        preset = preset_named(word)
        return f"Use --recipe {preset.dialect}." if preset else peer_words.for_format(word)
    return peer_words.for_method(word) if option == "--method" else ""


def method_asked_by(word: str) -> str | None:
    """Of a word in a recipe. Tuning needs a text, so no word alone selects it."""
    return _ASKS_FOR.get(word)
