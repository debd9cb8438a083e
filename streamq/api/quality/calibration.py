"""`calibrate`: an importance matrix from a pass over text."""

import os
import time
from pathlib import Path

from streamq import defaults
from streamq.api.quality.model_pass import prepare_pass
from streamq.containers.gguf_output import GgufOutput
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stage import KeptWorkspace
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import locked
from streamq.errors import InputError, explained_os_errors
from streamq.models.weights import Model
from streamq.results import Calibration, Progress


def calibrate(
    source: Location,
    output: Location,
    *,
    text: Location | None = None,
    tokens: int = defaults.CALIBRATION_TOKENS,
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
    job = prepare_pass(source, text, tokens, context, family, revision, memory, workers)
    from streamq.forward.runner import Runner
    from streamq.importance import calibration
    from streamq.importance.calibration_work import refuse_other_file

    model, (ids, warnings) = job.model, job.sequences
    _refuse_within_source(destination, model)
    dataset = ascii(Path(text).name)[1:-1] if text else "random tokens"
    with explained_os_errors(destination.locate()):
        refuse_other_file(destination)
        reserve = calibration.sums_bytes(model)
        runner = Runner(model, ids, job.cap, reserve=reserve, spill_folder=destination.root)
        stage = calibration.CalibrationStage(runner, job.values, dataset, restart)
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
        text=None if text is None else os.fspath(text),
        sequences=len(ids),
        tokens=ids.size,
        entries=stage.entries,
        layers=len(runner.layers),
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
