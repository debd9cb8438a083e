"""Writes a release's cards, plot and page. One that the user has edited stays as it is."""

import re
from collections.abc import Iterator, Sequence

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.gguf_output import MMPROJ, is_gguf_name
from streamq.engine.state.job_record import WORK
from streamq.engine.stores.finished import Finished
from streamq.planning.settings import WITH_TOWER
from streamq.planning.summary import totals
from streamq.releases.card import card
from streamq.releases.comparison import comparison
from streamq.releases.folder import Entry, ReleaseFolder, Score
from streamq.releases.listing import Listed, Listing
from streamq.releases.plot import PLOT, plot

README, PAGE = "README.md", "report.html"
_LICENCE = re.compile(r"[^/]*(licen[cs]e|notice|copying|use_policy)[^/]*", re.IGNORECASE)
_SEAL = "<!-- streamq %s -->\n"
_SEAL_LENGTH = len(_SEAL % checksum(b""))


def weights_checksum(finished: Finished) -> str:
    """Of the pieces and the config: all that a score depends on, but for the text's tokens."""
    manifest = finished.manifest
    pieces = (each for output in manifest.outputs for own in output.checksums for each in own)
    return combined_checksum([manifest.identity.get("the source's config.json", ""), *pieces])


def score_of(entry: Entry, finished: Finished) -> Score | None:
    """None if it is of other weights."""
    is_true = entry.score and entry.score.weights == weights_checksum(finished)
    return entry.score if is_true else None


def listing_of(release: ReleaseFolder, entries: Sequence[Entry]) -> Listing:
    record, outputs, commits = release.record, [], set()
    for entry in entries:
        finished = release.finished(entry)
        outputs.append(_listed(release, entry, finished))
        commits.add(finished.manifest.hub.commit if finished.manifest.hub else None)
    is_scored = any(each.kl_divergence is not None for each in outputs)
    return Listing(
        record.name,
        outputs,
        record.source_bytes,
        record.base_model,
        commits.pop() if len(commits) == 1 else None,
        record.front_matter,
        record.owner,
        record.text.name if record.text and is_scored else None,
        record.text.tokens if record.text and is_scored else 0,
        None if is_scored else record.unscored,
    )


def _listed(release: ReleaseFolder, entry: Entry, finished: Finished) -> Listed:
    manifest, output, record = finished.manifest, finished.store.folder, release.record
    source = [record.base_model or record.name]
    if manifest.hub and manifest.hub.model == record.base_model:
        source += "--revision", manifest.hub.commit
    score = score_of(entry, finished) or Score("", notes=[*filter(None, [record.unscored])])
    outdated = "It was updated to a later state of its source, with importance from an earlier one."
    return Listed(
        entry.label,
        manifest.settings.to,
        entry.repository,
        [output.shown(name) for name in finished.store.weight_files if name != MMPROJ],
        manifest.output_bytes,
        totals(finished.store.layout).bits_per_weight,
        manifest.settings.method,
        manifest.error.relative,
        [
            "streamq",
            "quantize",
            source[0],
            entry.path.rpartition("/")[2],
            *source[1:],
            *entry.flags,
        ],
        manifest.settings.runtime or _usual_runtime(finished),
        output.shown(MMPROJ) if MMPROJ in finished.store.weight_files else None,
        score.kl_divergence,
        score.kl_standard_error,
        score.top1_agreement,
        [*score.notes, *[outdated] * bool(manifest.outdated_importance)],
    )


def _usual_runtime(finished: Finished) -> str | None:
    settings = finished.manifest.settings
    return "mlx-vlm" if settings.to == "mlx" and WITH_TOWER in settings.updates else None


def copy_licences(
    release: ReleaseFolder, entries: Sequence[Entry], checkpoint: Checkpoint, may_change: bool
) -> None:
    """Other targets copy them with the rest of the source's small files."""
    folder, earlier = release.folder, release.record.licences
    repository = next((entry.repository for entry in entries if is_gguf_name(entry.path)), None)
    if not repository or (earlier and not may_change):
        return
    names = (name for name in checkpoint.side_files if _LICENCE.fullmatch(name))
    now = {name: checkpoint.source.folder.read_whole(name) or b"" for name in names}
    for name in filter(_LICENCE.fullmatch, earlier | now):
        found = folder.read_whole(path := f"{repository}/{name}")
        if found is None or checksum(found) == earlier.get(name):  # Or else it is the user's.
            if name in now:
                folder.replace(path, now[name], WORK)
            else:
                folder.remove([path])
            folder.sync([path])
    release.record.licences = {name: checksum(data) for name, data in now.items()}


def files_in(release: ReleaseFolder, repository: str) -> list[str]:
    """Those that belong to no single output."""
    found = release.folder.list(repository).items()
    names = (name for name, entry in found if not entry.is_folder)
    return [name for name in names if name in (README, PLOT, *release.record.licences)]


def write_pages(release: ReleaseFolder, listing: Listing) -> Iterator[str]:
    """It yields warnings."""
    picture = plot(listing)
    pages = {PAGE: comparison(listing), README: card(listing, None), PLOT: picture}
    for name in dict.fromkeys(output.folder for output in listing.outputs):
        pages |= {f"{name}/{README}": card(listing, name), f"{name}/{PLOT}": picture}
    folder = release.folder
    for path, text in pages.items():
        old, new = folder.read_whole(path), _sealed(text.encode()) if text else None
        if old == new:
            continue
        if old is not None and is_edited(old):
            yield (
                f"{folder.locate(path)} is yours or has your changes, so it stays, and may be out "
                "of date. To get streamq's, move it away and run the same command again."
            )
        elif new:
            folder.replace(path, new, WORK)
        else:
            folder.remove([path])
    folder.sync(pages)


def is_edited(page: bytes) -> bool:
    return page != _sealed(page[:-_SEAL_LENGTH])


def _sealed(data: bytes) -> bytes:
    data = data if data.endswith(b"\n") else data + b"\n"
    return data + (_SEAL % checksum(data)).encode()
