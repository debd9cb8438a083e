"""--emit axquant: what was done to each module, as AXQuant's execution manifest."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from streamq.checkpoints.side_files import AXQUANT_MANIFEST
from streamq.codecs.affine import Affine
from streamq.codecs.copy import COPY
from streamq.codecs.packed import Packed
from streamq.errors import InputError
from streamq.recipes.dialects.axquant import SCHEMA
from streamq.targets.mlx import module_of
from streamq.targets.target import Decision, Files, Request

_TIMELESS = "1970-01-01T00:00:00Z"  # The schema wants a time, and equal jobs must give equal bytes.
_ONLY_IN_VERSION_2 = "mxfp4"


class _Record(msgspec.Struct, gc=False):
    """The fields are in sorted order, which is how AXQuant hashes a plan."""

    bits: int
    fallback: bool
    group_size: int | None
    metadata: dict[str, str]
    method: str
    module_path: str
    note: str
    success: bool = True


def add_axquant_manifest(files: Files, decisions: Sequence[Decision], request: Request) -> Files:
    listed = [d for d in decisions if d.codec != COPY or d.is_fallback]
    records = [
        _record(module, decision, request) for module, decision in _modules(listed, decisions)
    ]
    records.sort(key=lambda record: record.module_path)
    version = 2 if any(record.method == _ONLY_IN_VERSION_2 for record in records) else 1
    manifest = {
        "created_at": _TIMELESS,
        "plan_sha256": hashlib.sha256(msgspec.json.encode(records)).hexdigest(),
        "records": records,
        "schema_version": f"{SCHEMA}.v{version}",
    }
    return files.with_extra(AXQUANT_MANIFEST, msgspec.json.encode(manifest) + b"\n")


def _modules(
    listed: Sequence[Decision], decisions: Sequence[Decision]
) -> Iterator[tuple[str, Decision]]:
    """By the source's names, but for a source tensor whose parts fared differently."""
    codecs: dict[str, set[str]] = defaultdict(set)
    for decision in decisions:
        for weight in decision.tensor.weights:
            codecs[weight.stored.name].add(decision.codec.name)
    modules = {
        module_of(name if len(codecs[name]) == 1 else decision.tensor.name): decision
        for decision in listed
        for name in (weight.stored.name for weight in decision.tensor.weights)
    }
    return iter(modules.items())


def _record(module: str, decision: Decision, request: Request) -> _Record:
    codec = decision.codec
    if codec == COPY:
        return _Record(16, True, None, {}, "bf16", module, decision.reason)
    method = "affine" if isinstance(codec, Affine) else codec.name
    if not isinstance(codec, Packed) or method not in ("affine", _ONLY_IN_VERSION_2):
        raise InputError(
            f"--emit axquant: AXQuant's manifest has no word for {codec.name}, which "
            f"{decision.tensor.name} gets. Give it another codec with --bits or --rule, or leave "
            "out --emit."
        )
    is_left = request.tuned and decision.tensor.name not in request.tuned
    left = "not tuned" if request.iters else "no feedback"
    how = "repacked" if decision.is_repack else left if is_left else request.method
    note = decision.reason if decision.is_fallback else f"streamq, {how}"
    return _Record(codec.bits, decision.is_fallback, codec.block, {}, method, module, note)
