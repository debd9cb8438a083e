"""`inspect` and `status`. They only read, so they work while a job runs."""

import math
from dataclasses import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.gguf import stored_type
from streamq.containers.dtypes import byte_size
from streamq.containers.folder import Folder, MissingBytesError
from streamq.containers.local_folder import LocalFolder
from streamq.engine.chosen_parts import layers_chosen
from streamq.engine.state.job_record import read_record
from streamq.engine.state.journal import read_journal
from streamq.engine.state.lock import is_locked
from streamq.engine.state.manifest import read_manifest
from streamq.engine.stores.finished import Finished, is_output, not_an_output, with_manifest
from streamq.engine.swap import update_folder
from streamq.planning.summary import Row, fold, totals
from streamq.results import Inspection, Status


def inspect_source(checkpoint: Checkpoint) -> Inspection:
    tensors = checkpoint.tensors.values()
    weights, size = sum(math.prod(t.shape) for t in tensors), sum(t.size for t in tensors)
    family = (checkpoint.config or {}).get("model_type")
    return Inspection(
        kind="source",
        target=None,
        family=family if isinstance(family, str) else None,
        tensors=len(tensors),
        weights=weights,
        bytes=size,
        bits_per_weight=8 * size / max(weights, 1),
        relative_error=None,
        files=[*checkpoint.weight_files, *checkpoint.side_files],
        groups=fold(Row(t.name, t.shape, stored_type(t), t.size) for t in tensors),
    )


def inspect_output(finished: Finished) -> Inspection:
    manifest, sums = finished.manifest, totals(finished.store.layout)
    reasons = {name: tensor.reason for tensor in manifest.tensors for name in tensor.outputs}
    return Inspection(
        kind="output",
        target=manifest.settings.to,
        family=manifest.family,
        tensors=len(manifest.outputs),
        weights=sums.weights,
        bytes=sum(tensor.size for tensor in manifest.outputs),
        bits_per_weight=sums.bits_per_weight,
        relative_error=manifest.error.relative,
        files=[file.name for file in manifest.files],
        groups=fold(
            Row(t.name, t.shape, t.dtype, t.size, t.codec, reasons.get(t.name))
            for t in manifest.outputs
        ),
    )


def job_status(output: Folder) -> Status:
    try:
        return _look(output)
    except MissingBytesError:  # The job replaced or removed its record as we read it.
        return _look(output)


def _look(output: Folder) -> Status:
    running = is_locked(output)
    if isinstance(output, LocalFolder) and is_output(inner := update_folder(output)):
        return replace(_look(inner), state="running" if running else "interrupted")
    if record := read_record(output):
        receipts = read_journal(output, record.folder).values()
        return Status(
            state="running" if running else "interrupted",
            fingerprint=record.fingerprint,
            pieces=record.pieces,
            pieces_done=len(receipts),
            source_bytes=record.source_bytes,
            source_bytes_done=sum(receipt.source_bytes for receipt in receipts),
            layers_done=layers_chosen(output, record.folder),
        )
    if manifest := read_manifest(output):
        with_manifest(output, manifest).refuse_replaced()
        pieces = sum(len(tensor.checksums) for tensor in manifest.outputs)
        size = sum(byte_size(tensor.dtype, tensor.shape) for tensor in manifest.outputs)
        return Status("finished", manifest.fingerprint, pieces, pieces, size, size)
    if running:
        return Status("running", "", 0, 0, 0, 0)
    raise not_an_output(output)
