"""Makes the pieces of several jobs from one read of their source.

Pieces are ordered by their place in the source, and those that overlap there form a window. A task
reads each of its windows once. Every job keeps its own journal, and so ends as it would alone.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.containers.checksums import checksum
from streamq.containers.fetched import runs_of
from streamq.containers.folder import WINDOW_BYTES, Folder, Span
from streamq.engine.makers import Piece
from streamq.engine.runners.runner import Meter, Runner
from streamq.engine.sinks import Sink
from streamq.engine.state.lock import Fence
from streamq.engine.tasks import Made, Outlet, buffer_for, read_pieces
from streamq.engine.work import Work
from streamq.engine.writing import Writing

# Pieces that are cut differently could chain without end. A window stops growing beyond this.
LARGEST_WINDOW = 4 * WINDOW_BYTES
PLACE = np.dtype([("position", "i8"), ("job", "i4"), ("file", "i4"), ("piece", "i8")])
Places = NDArray[np.void]


def places_of(works: Sequence[Work], wanted: Iterable[Iterable[int]]) -> Places:
    """Of each work's wanted pieces, in the order of the source. `file` counts its weight files."""
    sizes = {name: entry.size for work in works for name, entry in work.source_files.items()}
    names = sorted(sizes)
    starts = dict(
        zip(names, itertools.accumulate(map(sizes.__getitem__, names), initial=0), strict=False)
    )

    def rows() -> Iterator[tuple[int, int, int, int]]:
        for job, (work, numbers) in enumerate(zip(works, wanted, strict=True)):
            files, layout = {f.name: i for i, f in enumerate(work.weight_files)}, work.layout
            for number in numbers:
                first = work.recipe_for(number)[0][0]
                file = files[layout.tensors[layout.find(number)[0]].parts[0].file]
                yield starts[first.file] + first.offset, job, file, number

    found: Places = np.fromiter(rows(), PLACE)
    return found[np.argsort(found["position"], kind="stable")]


class Window(NamedTuple):
    spans: list[Span]
    pieces: list[tuple[int, Piece]]  # Each with its job.

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def windows(pieces: Iterable[tuple[int, Piece]]) -> Iterator[Window]:
    window = Window([], [])
    for job, piece in pieces:
        size, grown = window.size, Window(runs_of([*window.spans, *piece.reads]), window.pieces)
        # It is the first span that counts: neighbours share their scales.
        first = piece.reads[0]
        overlaps = any(
            s.file == first.file and s.offset <= first.offset < s.offset + s.size
            for s in window.spans
        )
        if window.pieces and (not overlaps or grown.size > max(size, piece.size, LARGEST_WINDOW)):
            yield window
            grown = Window(runs_of(piece.reads), [])
        window = grown
        window.pieces.append((job, piece))
    if window.pieces:
        yield window


@dataclass(frozen=True)
class MakeWindows:
    source: Folder
    windows: list[Window]
    sinks: Mapping[int, tuple[Sink, Fence]]
    sync: bool

    def read_ahead(self) -> None:
        self.source.read_ahead(runs_of(span for window in self.windows for span in window.spans))

    def __call__(self) -> list[tuple[int, Made]]:
        for _, fence in self.sinks.values():
            fence.check()
        # One for each weight file, so that no staged file outlasts its own.
        outlets: dict[tuple[int, str], Outlet] = {}
        try:
            self._make(outlets)
        finally:
            for outlet in outlets.values():
                outlet.close()
        return [(job, outlet.made()) for (job, _), outlet in outlets.items()]

    def _make(self, outlets: dict[tuple[int, str], Outlet]) -> None:
        buffer = buffer_for(piece for window in self.windows for _, piece in window.pieces)
        inputs = read_pieces(self.source, [window.spans for window in self.windows])
        for window, data in zip(self.windows, inputs, strict=True):
            starts = [(span.file, span.offset) for span in window.spans]
            views, sums = {}, {}
            for span in {span for _, piece in window.pieces for span in piece.reads}:
                index = bisect.bisect(starts, (span.file, span.offset)) - 1
                views[span] = data[index][span.offset - starts[index][1] :][: span.size]
                sums[span] = checksum(views[span])
            for job, piece in window.pieces:
                if (key := (job, piece.writes[0].file)) not in outlets:
                    outlets[key] = Outlet(self.source, *self.sinks[job], self.sync)
                read = tuple(sums[span] for span in piece.reads)
                outlets[key].make(piece, [views[span] for span in piece.reads], read, buffer)
            views.clear()  # Unmap this window before the next is mapped.
            data.clear()


def write_together(jobs: Sequence[Writing], places: Places, runner: Runner, meter: Meter) -> None:
    """The pieces' files must be open. The meter counts each job's reads apart."""
    source = jobs[0].work.source
    sinks = {n: (job.draft.sink(runner.is_cluster), job.fence) for n, job in enumerate(jobs)}
    pieces = ((int(row["job"]), jobs[row["job"]].piece(int(row["piece"]))) for row in places)
    tasks = (
        MakeWindows(source, batch, sinks, runner.is_cluster)
        for batch in runner.batches(source, windows(pieces), lambda window: window.size)
    )
    with ExitStack() as stack:
        journals = [stack.enter_context(job.journal()) for job in jobs]

        def collect(results: list[tuple[int, Made]]) -> None:
            for job, made in results:
                journals[job](made)
            meter.advance(sum(r.source_bytes for _, made in results for r in made.receipts))

        runner.run(tasks, collect)
