"""`report`: a finished output's manifest as one page."""

from streamq.containers.locations import Location, output_at
from streamq.engine.stores.finished import open_finished
from streamq.errors import explained_os_errors
from streamq.reports.destination import destination, name_of, write
from streamq.reports.entries import entries_of
from streamq.reports.page import WrittenReport, page


def report(output: Location, file: Location | None = None) -> WrittenReport:
    """With no `file`, the page goes beside the output."""
    folder = output_at(output)
    with explained_os_errors(folder.locate()):
        manifest = open_finished(folder).manifest
        path = destination(folder, file)
        entries = entries_of(manifest)
        write(path, page(name_of(folder), manifest, entries))
    return WrittenReport(str(path), len(entries), sum(entry.is_fallback for entry in entries))
