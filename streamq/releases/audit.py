"""`verify` and `status` for a release's folder."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from streamq import notices
from streamq.containers.checksums import combined_checksum
from streamq.containers.folder import Folder
from streamq.engine.audit.inspection import job_status
from streamq.engine.state.lock import is_locked
from streamq.engine.state.manifest import DamagedManifestError
from streamq.engine.stores.finished import is_output
from streamq.errors import StreamqError
from streamq.releases.folder import ReleaseFolder
from streamq.releases.uploads import Uploads
from streamq.results import Damage, OutputStatus, Status, Verification


def verify_release(
    release: ReleaseFolder, verify: Callable[[Folder, Collection[str]], Verification]
) -> Verification:
    """A file that lies only on the Hub is held against the checksum that the Hub gives."""
    record, folder = release.record, release.folder
    if not record.is_finished:
        raise StreamqError(
            f"{folder.locate()} is unfinished. Wait for its run, or run that command again; "
            "`streamq status` shows where it stands."
        )
    found: list[Verification] = []
    on_hub = 0
    if record.owner and not all(map(folder.stat, record.sent)):
        Uploads(release, record.owner, False, None).forget_lost()  # Those then count as missing.
    for entry in record.outputs:
        output, away = release.output(entry), list[str]()
        if not output.list():
            gone = Damage(entry.path, None, "it is missing; `streamq release` makes it again")
            found.append(Verification(False, 0, [gone], [], False, [], None))
            continue
        if is_output(output):
            with suppress(DamagedManifestError):  # The verifier reports that.
                away += release.away(entry, release.finished(entry))
        found.append(_within(entry.repository, entry.label, verify(output, away)))
        on_hub += len(away)
    damaged = [damage for each in found for damage in each.damaged]
    if on_hub:
        notices.tell(f"{on_hub:,} file(s) lie only on the Hub, and go by its checksums alone.")
    return Verification(
        ok=not damaged and all(each.ok for each in found),
        tensors=sum(each.tensors for each in found),
        damaged=damaged,
        repaired=[damage for each in found for damage in each.repaired],
        compared_with_source=all(each.compared_with_source for each in found),
        source_differences=[line for each in found for line in each.source_differences],
        relative_error=None,
    )


def _within(repository: str, label: str, found: Verification) -> Verification:
    damaged, repaired = (
        [replace(each, file=f"{repository}/{each.file}") for each in own]
        for own in (found.damaged, found.repaired)
    )
    differences = [f"{label}: {line}" for line in found.source_differences]
    return replace(found, damaged=damaged, repaired=repaired, source_differences=differences)


def release_status(release: ReleaseFolder) -> Status:
    record, waiting = release.record, Status("waiting", "", 0, 0, 0, 0)
    is_running = is_locked(release.folder)
    outputs = {entry.path: release.output(entry) for entry in record.outputs}
    found = {
        p: job_status(output) if is_output(output) else waiting for p, output in outputs.items()
    }
    own = found.values()
    is_finished = record.is_finished and all(each.state == "finished" for each in own)
    return Status(
        "running" if is_running else "finished" if is_finished else "interrupted",
        combined_checksum(each.fingerprint for each in own),
        sum(each.pieces for each in own),
        sum(each.pieces_done for each in own),
        sum(each.source_bytes for each in own),
        sum(each.source_bytes_done for each in own),
        sum(each.layers_done for each in own),
        [
            OutputStatus(path, each.state, each.pieces, each.pieces_done)
            for path, each in found.items()
        ],
    )
