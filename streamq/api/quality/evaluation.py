"""`eval`: how far outputs' predictions are from their source's."""

import math
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from streamq import defaults
from streamq.api.quality.model_pass import ModelPass, prepare_pass
from streamq.containers.locations import Location
from streamq.errors import explained_os_errors
from streamq.evaluation.outputs import DecodedOutput, open_output
from streamq.evaluation.results import Evaluation, OutputQuality
from streamq.results import Progress

if TYPE_CHECKING:
    from streamq.evaluation.evaluation import Reference


def evaluate(
    source: Location,
    outputs: Sequence[Location],
    *,
    text: Location,
    tokens: int = defaults.EVALUATION_TOKENS,
    context: int = defaults.CONTEXT,
    family: Location | None = None,
    revision: str | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Compare each output's predictions with the source's, which is run once."""
    started = time.monotonic()
    job = prepare_pass(source, text, tokens, context, family, revision, memory, workers)
    with explained_os_errors(os.fspath(source)):
        opened = [open_output(output, job.model) for output in outputs]  # Before the long pass.
        reference = _reference(job, progress, opened)
        found = [
            _quality(reference, output, decoded, f"output {number} of {len(outputs)}")
            for number, (output, decoded) in enumerate(zip(outputs, opened, strict=True), 1)
        ]
    checkpoint, (ids, warnings) = job.model.checkpoint, job.sequences
    return Evaluation(
        source=checkpoint.source.locate(),
        text=os.fspath(text),
        sequences=len(ids),
        tokens=ids.size,
        source_bytes=sum(tensor.size for tensor in checkpoint.tensors.values()),
        source_perplexity=reference.perplexity,
        outputs=found,
        seconds=time.monotonic() - started,
        warnings=warnings,
    )


def reference_pass(
    source: Location,
    *,
    text: Location,
    tokens: int = defaults.EVALUATION_TOKENS,
    context: int = defaults.CONTEXT,
    memory: int | str | None = None,
    workers: int | None = None,
) -> "Reference":
    """For outputs that come one by one: give it to `quality_of`, or call its `score`."""
    return _reference(
        prepare_pass(source, text, tokens, context, None, None, memory, workers), None
    )


def quality_of(reference: "Reference", output: Location) -> OutputQuality:
    return _quality(reference, output, open_output(output, reference.model), "output")


def _reference(
    job: ModelPass, progress: Progress | None, outputs: Sequence[DecodedOutput] = ()
) -> "Reference":
    from streamq.evaluation.evaluation import STATE_SETS, Reference
    from streamq.forward.runner import Runner

    outer = [weight for weight in job.model.weights if weight.layer is None]
    sliced = outer + [held for output in outputs for own in outer for held in output.held_as(own)]
    tokens = job.sequences.tokens
    runner = Runner(job.model, tokens, job.cap, decodes=True, sliced=sliced, state_sets=STATE_SETS)
    return Reference(runner, job.values, progress)


def _quality(
    reference: "Reference", output: Location, decoded: DecodedOutput, stage: str
) -> OutputQuality:
    scores = reference.score(decoded, decoded.as_head, stage)
    count = sum(math.prod(weight.shape) for weight in reference.model.weights)
    return OutputQuality(
        output=os.fspath(output),
        kind=decoded.kind,
        weight_bytes=decoded.weight_bytes,
        bits_per_weight=8 * decoded.weight_bytes / count,
        scores=scores,
        notes=[*decoded.notes, *([] if scores else ["Its logits are NaN or infinite."])],
    )
