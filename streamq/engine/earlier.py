"""What an output holds from an earlier job."""

from contextlib import suppress

from streamq.containers.folder import Folder, is_safe_name
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.state import job_record
from streamq.engine.state.job_record import JobRecord, Owned
from streamq.engine.state.manifest import (
    MANIFEST,
    Headline,
    decode_headline,
    read_manifest,
)
from streamq.engine.stores.finished import Finished, with_manifest
from streamq.errors import StreamqError

Earlier = JobRecord | Finished | None


def read_earlier(output: Folder) -> Earlier:
    if record := job_record.read_record(output):
        return record
    manifest = read_manifest(output)
    return with_manifest(output, manifest).refuse_replaced() if manifest else None


def earlier_method(output: Folder) -> str | None:
    """It skips a manifest's long lists. What is wrong there is for the job to report."""
    with suppress(StreamqError, *JSON_ERRORS):
        if record := job_record.read_record(output):
            return record.identity.get("--method")
        if data := output.read_whole(MANIFEST):
            headline = decode_headline(data)
            return None if is_deleted(output, headline) else headline.identity.get("--method")
    return None


def is_deleted(output: Folder, manifest: Headline) -> bool:
    """Deleting a GGUF file is how people start again."""
    names = (file.name for file in manifest.files if file.header_size and is_safe_name(file.name))
    return output.is_named_as_file and not any(map(output.stat, names))


def owned_by(earlier: Earlier) -> Owned:
    if isinstance(earlier, JobRecord):
        # Until they are published, the runtime's files lie in the work folder. One of the same
        # name outside it is someone else's.
        written = earlier.owned if earlier.publishing or earlier.owned.arrays else Owned()
        # What may still be loadable goes last, and so is removed first.
        return earlier.inherited + written if earlier.cleared else written + earlier.inherited
    return earlier.store.owned() if earlier else Owned()
