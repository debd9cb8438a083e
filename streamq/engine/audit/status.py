"""`status`: where a job stands. It only reads, so it works while the job runs."""

from streamq.containers.dtypes import byte_size
from streamq.containers.folder import Folder, MissingBytesError
from streamq.engine.state.job_record import read_record
from streamq.engine.state.journal import read_journal
from streamq.engine.state.lock import is_locked
from streamq.engine.state.manifest import read_manifest
from streamq.engine.stores.finished import not_an_output, with_manifest
from streamq.results import Status


def job_status(output: Folder) -> Status:
    try:
        return _look(output)
    except MissingBytesError:  # The job replaced or removed its record as we read it.
        return _look(output)


def _look(output: Folder) -> Status:
    running = is_locked(output)
    if record := read_record(output):
        receipts = read_journal(output, record.folder).values()
        return Status(
            state="running" if running else "interrupted",
            fingerprint=record.fingerprint,
            pieces=record.pieces,
            pieces_done=len(receipts),
            source_bytes=record.source_bytes,
            source_bytes_done=sum(receipt.source_bytes for receipt in receipts),
        )
    if manifest := read_manifest(output):
        with_manifest(output, manifest).refuse_replaced()
        pieces = sum(len(tensor.checksums) for tensor in manifest.outputs)
        size = sum(byte_size(tensor.dtype, tensor.shape) for tensor in manifest.outputs)
        return Status("finished", manifest.fingerprint, pieces, pieces, size, size)
    if running:
        return Status("running", "", 0, 0, 0, 0)
    raise not_an_output(output)
