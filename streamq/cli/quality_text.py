"""The results of `calibrate` and `eval` as lines of text."""

from collections.abc import Iterator

from streamq.cli.text import duration, table
from streamq.evaluation.results import Calibration, Evaluation, OutputQuality
from streamq.sizes import format_size


def calibration(result: Calibration) -> Iterator[str]:
    yield f"Wrote {result.output}: {result.entries:,} entries, in {duration(result.seconds)}."
    origin = f"tokens of {result.text}" if result.text else "random tokens"
    yield f"Measured on {result.tokens:,} {origin}, in {result.sequences:,} sequence(s)."
    if result.layers_resumed:
        yield f"An earlier run had done {result.layers_resumed} of {result.layers} layers."
    if found := result.coverage:
        yield (
            f"Reached {found.reached:,} of {found.experts:,} experts. The median one saw "
            f"{found.median_tokens:,} tokens, and the least used {found.fewest_tokens:,}."
        )
    yield from (f"warning: {warning}" for warning in result.warnings)


def _row(found: OutputQuality) -> tuple[str, ...]:
    size = found.output, found.kind, format_size(found.weight_bytes), f"{found.bits_per_weight:.2f}"
    if not (scores := found.scores):
        return (*size, "", "", "", "")
    error = "" if scores.kl_standard_error is None else f"{scores.kl_standard_error:.5f}"
    agreement = f"{scores.top1_agreement:.1%}"
    return (*size, f"{scores.kl_divergence:.5f}", error, agreement, f"{scores.perplexity:.3f}")


def evaluation(result: Evaluation) -> Iterator[str]:
    heading = ("model", "kind", "size", "bits", "KL", "std. error", "top-1", "perplexity")
    size, perplexity = format_size(result.source_bytes), f"{result.source_perplexity:.3f}"
    source = ("source", "", size, "", "", "", "", perplexity)
    yield from table([heading, source, *map(_row, result.outputs)], right_aligned=range(2, 8))
    yield (
        f"Measured on {result.tokens:,} tokens of {result.text}, in {result.sequences:,} "
        f"sequence(s), in {duration(result.seconds)}."
    )
    yield from (f"note: {found.output}: {note}" for found in result.outputs for note in found.notes)
    yield from (f"warning: {warning}" for warning in result.warnings)
