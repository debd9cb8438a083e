"""`report`: a finished output's manifest as one page, or a release's outputs side by side."""

from streamq.containers.folder import Folder
from streamq.containers.locations import Location, output_at
from streamq.engine.stores.finished import open_finished
from streamq.errors import explained_os_errors
from streamq.releases.comparison import comparison
from streamq.releases.folder import is_release, open_release
from streamq.releases.pages import listing_of
from streamq.reports.destination import destination, name_of, write
from streamq.reports.entries import entries_of
from streamq.reports.page import page
from streamq.results import Report


def report(output: Location, file: Location | None = None) -> Report:
    """With no `file`, the page goes beside the output."""
    folder = output_at(output)
    with explained_os_errors(folder.locate()):
        if is_release(folder):
            return _of_release(folder, file)
        manifest = open_finished(folder).manifest
        path = destination(folder, file)
        entries = entries_of(manifest)
        write(path, page(name_of(folder), manifest, entries))
    return Report(str(path), len(entries), sum(entry.is_fallback for entry in entries))


def _of_release(folder: Folder, file: Location | None) -> Report:
    release = open_release(folder)
    entries, path = release.record.outputs, destination(folder, file)
    write(path, comparison(listing_of(release, entries)))
    outputs = (output for entry in entries for output in release.finished(entry).manifest.outputs)
    fallbacks = [output.fallback is not None for output in outputs]
    return Report(str(path), len(fallbacks), sum(fallbacks))
