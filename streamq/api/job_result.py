"""What a job that has ended returns."""

import time

from streamq.containers.folder import Folder
from streamq.engine.job import Outcome
from streamq.planning import summary
from streamq.planning.layout import Layout
from streamq.results import (
    JobResult,
)


def job_result(
    folder: Folder,
    layout: Layout,
    outcome: Outcome,
    started: float,
    warnings: list[str],
    notes: list[str],
) -> JobResult:
    manifest = outcome.manifest
    totals = summary.totals(layout)
    return JobResult(
        output=folder.locate(manifest.files[0].name if folder.is_named_as_file else ""),
        fingerprint=manifest.fingerprint,
        already_finished=outcome.already_finished,
        pieces=layout.piece_count,
        pieces_resumed=outcome.pieces_resumed,
        output_bytes=manifest.output_bytes,
        bits_per_weight=totals.bits_per_weight,
        quantized_share=totals.quantized_share,
        relative_error=manifest.error.relative,
        seconds=time.monotonic() - started,
        warnings=[*warnings, *manifest.warnings],
        notes=notes,
        method=manifest.settings.method,
    )
