"""AXQuant's execution manifest: a record for each module that was quantized."""

from typing import Any

import msgspec

from streamq.codecs.copy import COPY
from streamq.recipes.codec_names import codec_of
from streamq.recipes.patterns import rules_from
from streamq.recipes.recipe import BadRecipeError, Recipe

SCHEMA = "axquant.quantizer-execution"
_REFINEMENTS = ("awq", "dwq", "gptq", "gptq-act")  # Each ends in the affine packing.


class _ModuleRecord(msgspec.Struct, gc=False):
    module_path: str
    method: str
    bits: int
    group_size: int | None = None
    success: bool = True


class _ExecutionManifest(msgspec.Struct):
    schema_version: str
    records: list[_ModuleRecord]


def recognizes(content: dict[str, Any]) -> bool:
    return str(content.get("schema_version")).startswith("axquant.")


def read(content: dict[str, Any]) -> Recipe:
    if content["schema_version"] not in (f"{SCHEMA}.v1", f"{SCHEMA}.v2"):
        raise BadRecipeError(
            f"its schema is {content['schema_version']:.80}, not {SCHEMA}.v1 or .v2. "
            "Give the model's axquant_quantizer_execution.json"
        )
    records = msgspec.convert(content, _ExecutionManifest).records
    done = [record for record in records if record.success]
    if not done:
        raise BadRecipeError("it has no successful record. Give another recipe")
    failed = len(records) - len(done)
    note = f"{failed:,} AXQuant record(s) have success false, so their modules are left alone."
    return Recipe(
        "AXQuant",
        rules_from(((record.module_path, record) for record in done), _codec),
        default=COPY.name,
        methods=tuple(sorted({r.method.lower() for r in done}.intersection(_REFINEMENTS))),
        notes=(note,) if failed else (),
    )


def _codec(record: _ModuleRecord) -> str:
    method = record.method.lower()
    if method == "bf16":
        return COPY.name
    return codec_of("affine" if method in _REFINEMENTS else method, record.bits, record.group_size)
