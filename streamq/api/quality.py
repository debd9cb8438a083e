"""`calibrate` and `eval`. They need the `quality` extra, which is imported only when they run."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from streamq import defaults
from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.side_files import CONFIG
from streamq.checkpoints.source import Source, download, find_source, streamed_if_too_large
from streamq.containers.gguf_output import GgufOutput
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stage import KeptWorkspace
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import locked
from streamq.errors import InputError, explained_os_errors
from streamq.evaluation.outputs import DecodedOutput, open_output
from streamq.families.recognition import recognize
from streamq.forward.texts.text import CALIBRATION, EVALUATION, Text, Texts
from streamq.models.weights import Model, WeightValues, read_values
from streamq.planning.options import read_family
from streamq.results import Calibration, Evaluation, OutputQuality, Progress
from streamq.sizes import parse_size

if TYPE_CHECKING:
    from streamq.evaluation.scoring import Reference
    from streamq.forward.tokens import Sequences

_MOST_TOKENS = 2**24  # An imatrix counts them in float32.


class Sample(NamedTuple):
    sequences: "Sequences"
    text: Text | None  # None for random tokens.


@dataclass(frozen=True)
class ModelPass:
    model: Model
    values: WeightValues
    sequences: "Sequences"
    text: Text | None
    cap: int | None


def _drawn(text: Text, model: Model, tokens: int, context: int) -> Sample:
    found = text.sequences(model, tokens, context=context)
    return Sample(found._replace(warnings=[*found.warnings, *text.notes]), text)


def check_sample(text: Text, tokens: int, context: int = defaults.CONTEXT) -> None:
    for option, count in (("--tokens", tokens), ("--context", context)):
        if not 2 <= count <= _MOST_TOKENS:
            raise InputError(f"{option} {count} is not a whole number from 2 to {_MOST_TOKENS:,}.")
    text.check()


def prepare_pass(
    source: Location | Source,
    text: Text,
    tokens: int,
    context: int,
    family: Location | None,
    revision: str | None,
    memory: int | str | None,
    workers: int | None,
    sample: Callable[[Text, Model, int, int], Sample] = _drawn,
) -> ModelPass:
    """It refuses all that it can before torch is imported, and a text before any download."""
    Resources(memory, workers)  # It checks both.
    check_sample(text, tokens, context)
    with explained_os_errors(source.locate() if isinstance(source, Source) else os.fspath(source)):
        model = _read_model(source, family, revision, lambda m: sample(text, m, tokens, context))
        sequences, used = sample(text, model, tokens, context)
        import torch

        if workers:
            torch.set_num_threads(workers)
    sequences.warnings.extend(model.checkpoint.source.notes)
    cap = None if memory is None else parse_size(memory, "--memory")
    values = partial(read_values, model.checkpoint.source.folder)
    return ModelPass(model, values, sequences, used, cap)


def _read_model(
    source: Location | Source,
    family: Location | None,
    revision: str | None,
    before_download: Callable[[Model], object],
) -> Model:
    family_text = None if family is None else read_family(family)
    found = source if isinstance(source, Source) else find_source(source, revision)
    checkpoint = read_checkpoint(found)
    if checkpoint.config is None:
        raise InputError(
            f"{checkpoint.source.locate()} cannot be run. Give the model as safetensors, in a "
            f"folder with its {CONFIG} and tokenizer."
        )
    model = recognize(checkpoint, family_text)
    if checkpoint.source.needs_download:
        from streamq.forward.skeleton import build_skeleton

        build_skeleton(model)  # It refuses what transformers cannot run.
        before_download(model)
        found = streamed_if_too_large(checkpoint.source, checkpoint.needed_files)
        if found.needs_download:
            found = download(found, revision, checkpoint.needed_files)
        return recognize(read_checkpoint(found), family_text)
    return model


def _to_calibrate_on(
    unfinished: GgufOutput | None, text: Text, model: Model, tokens: int, context: int
) -> Sample:
    """A pass that began with random tokens, or with a text's first ones, keeps them."""
    from streamq.forward.tokens import NoTokenizerError, random_sequences
    from streamq.importance.calibration import name_for
    from streamq.importance.calibration_work import has_progress

    if unfinished and has_progress(unfinished):
        if text.is_built_in:
            older: Sequences | None = random_sequences(model, tokens, context)
        else:
            older = text.first_sequences(model, tokens, context)
        if older and has_progress(unfinished, name_for(model, older.tokens)):
            return Sample(older, None if text.is_built_in else text)
    try:
        return _drawn(text, model, tokens, context)
    except NoTokenizerError:
        if not text.is_built_in:
            raise
        return Sample(random_sequences(model, tokens, context), None)


def calibrate(
    source: Location,
    output: Location,
    *,
    text: Texts | None = None,
    tokens: int | None = None,
    context: int = defaults.CONTEXT,
    family: Location | None = None,
    revision: str | None = None,
    restart: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Write an importance matrix, continuing an interrupted pass if there is one."""
    started = time.monotonic()
    destination = output_at(output)
    if not isinstance(destination, GgufOutput):
        raise InputError(f"{output} is not a local file whose name ends in .gguf. Give one.")
    given = Text(text, CALIBRATION, has_count=tokens is not None)
    count = defaults.CALIBRATION_TOKENS if tokens is None else tokens
    sample = partial(_to_calibrate_on, None if restart else destination)
    job = prepare_pass(source, given, count, context, family, revision, memory, workers, sample)
    from streamq.forward.forward_pass import ForwardPass
    from streamq.importance import calibration
    from streamq.importance.calibration_work import has_progress, refuse_other_file

    model, (ids, warnings) = job.model, job.sequences
    _refuse_within_source(destination, model)
    dataset = ascii(job.text.name)[1:-1] if job.text else "random tokens"
    with explained_os_errors(destination.locate(), partial(has_progress, destination)):
        refuse_other_file(destination)
        reserve = calibration.sums_bytes(model)
        forward = ForwardPass(model, ids, job.cap, reserve=reserve, spill_folder=destination.root)
        stage = calibration.CalibrationStage(forward, job.values, dataset, restart)
        checkpoint, cure = model.checkpoint, "Run the same command again, with --restart."
        with locked(destination) as fence:
            stage.run(
                KeptWorkspace(
                    ThreadRunner(1, progress),
                    checkpoint.source.folder,
                    checkpoint.weight_files,
                    cure,
                    fence=fence,
                    subfolder=f"{WORK}/{stage.name}",
                )
            )
    return Calibration(
        output=destination.locate(),
        text=job.text.locate() if job.text else None,
        sequences=len(ids),
        tokens=ids.size,
        entries=stage.entries,
        layers=len(forward.layers),
        layers_resumed=stage.layers_resumed,
        coverage=stage.coverage,
        seconds=time.monotonic() - started,
        warnings=[*warnings, *stage.warnings],
    )


def _refuse_within_source(destination: GgufOutput, model: Model) -> None:
    folder = model.checkpoint.source.folder
    if isinstance(folder, LocalFolder) and destination.root.resolve().is_relative_to(
        folder.root.resolve()
    ):
        raise InputError(
            f"{destination.locate()} lies inside the source, which streamq never writes to. "
            "Choose another folder."
        )


def evaluate(
    source: Location,
    outputs: Location | Sequence[Location],
    *,
    text: Texts | None = None,
    tokens: int | None = None,
    context: int = defaults.CONTEXT,
    family: Location | None = None,
    revision: str | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Compare each output's predictions with the source's, which is run once."""
    started = time.monotonic()
    outputs = [outputs] if isinstance(outputs, str | os.PathLike) else outputs
    given, count = text_to_evaluate_on(text, tokens)
    job = prepare_pass(source, given, count, context, family, revision, memory, workers)
    with explained_os_errors(os.fspath(source)):
        opened = [open_output(output, job.model) for output in outputs]  # Before the long pass.
        reference = reference_of(job, progress, opened)
        found = [
            _quality(reference, output, decoded, f"output {number} of {len(outputs)}")
            for number, (output, decoded) in enumerate(zip(outputs, opened, strict=True), 1)
        ]
    checkpoint, (ids, warnings) = job.model.checkpoint, job.sequences
    return Evaluation(
        source=checkpoint.source.locate(),
        text=given.locate(),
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
    text: Texts | None = None,
    tokens: int | None = None,
    context: int = defaults.CONTEXT,
    memory: int | str | None = None,
    workers: int | None = None,
) -> "Reference":
    """For outputs that come one by one: give it to `quality_of`, or call its `score`."""
    given, count = text_to_evaluate_on(text, tokens)
    job = prepare_pass(source, given, count, context, None, None, memory, workers)
    return reference_of(job, None)


def text_to_evaluate_on(text: Texts | None, tokens: int | None) -> tuple[Text, int]:
    given = Text(text, EVALUATION, has_count=tokens is not None)
    return given, defaults.EVALUATION_TOKENS if tokens is None else tokens


def quality_of(reference: "Reference", output: Location, stage: str = "output") -> OutputQuality:
    return _quality(reference, output, open_output(output, reference.model), stage)


def reference_of(
    job: ModelPass, progress: Progress | None, outputs: Sequence[DecodedOutput] = ()
) -> "Reference":
    from streamq.evaluation.scoring import STATE_SETS, Reference
    from streamq.forward.forward_pass import ForwardPass

    outer = [weight for weight in job.model.weights if weight.layer is None]
    sliced = outer + [held for output in outputs for own in outer for held in output.held_as(own)]
    tokens = job.sequences.tokens
    forward = ForwardPass(
        job.model, tokens, job.cap, decodes=True, sliced=sliced, state_sets=STATE_SETS
    )
    return Reference(forward, job.values, progress)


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
