"""Each result as lines of text for a terminal."""

from collections.abc import Iterator, Sequence
from functools import singledispatch

from streamq.errors import printable
from streamq.results import (
    Damage,
    ExpertCoverage,
    Explanation,
    Inspection,
    JobResult,
    PlanSummary,
    Presets,
    RecipeText,
    Status,
    TensorGroup,
    Verification,
)
from streamq.sizes import format_size

_MOST_ROWS = 40


def table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()) -> Iterator[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            cell.rjust(width) if number in right_aligned else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {rest} s"


def coverage(found: ExpertCoverage | None) -> Iterator[str]:
    if found:
        yield (
            f"Reached {found.reached:,} of {found.experts:,} experts. The median one saw "
            f"{found.median_tokens:,} tokens, and the least used {found.fewest_tokens:,}."
        )


@singledispatch
def render(result: object) -> Iterator[str]:
    raise TypeError(f"cannot render {type(result)}")


def _capped(lines: list[str]) -> Iterator[str]:
    yield from lines[:_MOST_ROWS]
    if len(lines) > _MOST_ROWS:
        yield f"... and {len(lines) - _MOST_ROWS:,} more; --json lists them all"


def _groups(groups: list[TensorGroup]) -> Iterator[str]:
    rows = [
        (g.name, f"{g.count:,}", str(g.shape), g.dtype, g.codec or "", format_size(g.bytes))
        for g in groups
    ]
    codec = "codec" if any(group.codec for group in groups) else ""
    heading = ("tensor", "count", "shape", "dtype", codec, "size")
    return _capped(list(table([heading, *rows], right_aligned=(1, 5))))


def _notes_and_warnings(result: PlanSummary | JobResult) -> Iterator[str]:
    yield from (f"note: {note}" for note in result.notes)
    yield from (f"warning: {warning}" for warning in result.warnings)


def _explanation(found: Explanation) -> Iterator[str]:
    winner, *losers = found.rules
    layer = "" if found.layer is None else f" in layer {found.layer}"
    rows = [
        ("from", f"{', '.join(found.sources)} ({found.role}{layer})"),
        ("winner", f"{winner.codec}: {winner.reason}"),
        *(("outranks", f"{rule.codec}: {rule.reason}") for rule in losers),
        ("result", found.codec + (f": {found.reason}" if found.reason != winner.reason else "")),
    ]
    yield found.name
    yield from (f"  {line}" for line in table(rows))


def _nearby(plan: PlanSummary) -> Iterator[str]:
    rows = [
        (
            format_size(size.output_bytes),
            f"{size.bits_per_weight:.2f}",
            "this plan" if size.output_bytes == plan.output_bytes else f"{size.relative_loss:.2f}x",
        )
        for size in plan.nearby_sizes
    ]
    if len(rows) > 1:
        yield from ("", *table([("size", "bits", "predicted loss"), *rows], (0, 1, 2)), "")


@render.register
def _plan(plan: PlanSummary) -> Iterator[str]:
    if plan.explanations:
        yield from _capped([line for found in plan.explanations for line in _explanation(found)])
        yield from _notes_and_warnings(plan)
        return
    yield from _groups(plan.groups)
    yield ""
    workers = f"{plan.workers} worker{'s' * (plan.workers > 1)}"
    facts = {
        "model": f"{plan.family or 'any tensors'}, {plan.weights:,} weights",
        "target": f"{plan.target}, by {plan.method}; {plan.quantized_share:.2%} quantized",
        "size": f"{format_size(plan.source_bytes)} to {format_size(plan.output_bytes)}, "
        f"{plan.bits_per_weight:.3f} bits per weight",
        "memory": f"at most {format_size(plan.memory_bytes)} with {workers} "
        f"(cap {format_size(plan.memory_cap_bytes)})",
        "disk": format_size(plan.disk_bytes),
        "fallbacks": str(sum(group.count for group in plan.fallbacks) or "none"),
        "left out": ", ".join(_capped(plan.ignored_files)) or "no files",
    }
    if plan.core_seconds:
        facts["time"] = f"about {duration(plan.core_seconds)} of one core; cores share it"
    yield from table(list(facts.items()))
    yield from _nearby(plan)
    yield from _notes_and_warnings(plan)
    if plan.family_file:
        yield from ("", "A file for --family to start from:", "", *plan.family_file.splitlines())


@render.register
def _recipe(text: RecipeText) -> Iterator[str]:
    yield from text.toml.splitlines()


@render.register
def _presets(found: Presets) -> Iterator[str]:
    return table(list(found.presets.items()))


@render.register
def _job(result: JobResult) -> Iterator[str]:
    yield from _notes_and_warnings(result)
    yield from coverage(result.coverage)
    if result.already_finished:
        yield f"{result.output} is finished already; nothing to do."
    else:
        kept = f", keeping {result.pieces_resumed:,} of {result.pieces:,} pieces from before"
        ending = kept if result.pieces_resumed else ""
        yield f"Wrote {result.output} in {duration(result.seconds)}{ending}."
    size = f"{format_size(result.output_bytes)}, {result.bits_per_weight:.3f} bits per weight"
    if not result.quantized_share and not result.relative_error:
        yield f"{size}, nothing quantized"
        return
    yield (
        f"{size}, {result.quantized_share:.2%} quantized by {result.method}, "
        f"relative error {result.relative_error:.4f}"
    )


def _damage(label: str, items: list[Damage]) -> Iterator[str]:
    return _capped(
        [f"{label}: {f'{d.tensor} in ' if d.tensor else ''}{d.file}: {d.problem}" for d in items]
    )


@render.register
def _verification(result: Verification) -> Iterator[str]:
    yield from _damage("repaired", result.repaired)
    yield from _damage("damaged", result.damaged)
    yield from _capped(result.source_differences)
    if result.source_differences:
        yield "FAILED: the output was made from another source. Nothing was repaired."
    elif not result.ok:
        yield "FAILED: `streamq verify OUT --source SRC --repair` makes damaged parts again."
    elif result.relative_error is None and result.compared_with_source:
        yield f"OK: {result.tensors:,} tensors match their manifests, and decode to the source."
    elif result.relative_error is None:
        yield f"OK: {result.tensors:,} tensors and every file match the manifest."
    else:
        yield (
            f"OK: {result.tensors:,} tensors match the manifest, and decode to the source with a "
            f"relative error of {result.relative_error:.4f}."
        )


@render.register
def _status(status: Status) -> Iterator[str]:
    yield (
        f"{status.state}: {status.pieces_done:,} of {status.pieces:,} pieces, "
        f"{format_size(status.source_bytes_done)} of {format_size(status.source_bytes)} read"
    )
    rows = [
        (each.path, each.state, f"{each.pieces_done:,} of {each.pieces:,}")
        for each in status.outputs
    ]
    yield from (f"  {line}" for line in table(rows, right_aligned=(2,)))
    if status.layers_done and not status.pieces_done:
        yield f"{status.layers_done:,} layer(s) are rounded. Pieces are written once all are."
    if status.state == "interrupted":
        yield "Run the same command again to continue."


@render.register
def _inspection(found: Inspection) -> Iterator[str]:
    yield from _groups(found.groups)
    yield ""
    kind = " ".join(word for word in (found.family, found.target, found.kind) if word)
    error = "" if found.relative_error is None else f", relative error {found.relative_error:.4f}"
    yield (
        f"{kind}: {found.tensors:,} tensors, {found.weights:,} weights, "
        f"{format_size(found.bytes)}, {found.bits_per_weight:.3f} bits per weight{error}"
    )
