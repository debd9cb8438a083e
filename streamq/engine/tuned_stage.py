"""The stage that tunes. The arithmetic is a `Tuner`'s; this keeps its results, layer by layer."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import msgspec

from streamq.containers.checksums import combined_checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Folder
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Encode, Piece, Tally
from streamq.engine.runners.runner import Runner
from streamq.engine.scanning import scan
from streamq.engine.state.journal import Journal, read_journal
from streamq.engine.state.lock import Fence
from streamq.engine.tasks import Made
from streamq.engine.tuned_parts import TunedParts
from streamq.planning.tuning import TunedMatrix


class Ledger:
    """A tuner `write`s each matrix of the `remaining` layers, and `commit`s them in order."""

    def __init__(
        self, work: Conversion, parts: TunedParts, runner: Runner, check: Callable[[], None]
    ) -> None:
        self._work, self._parts, self._check = work, parts, check
        self.layers = work.plan.tuned_layers
        self.remaining = list(
            itertools.dropwhile(lambda n: parts.recover(n, self.layers[n]), self.layers)
        )
        sizes = {n: sum(map(self._source_bytes, own)) for n, own in self.layers.items()}
        total = sum(sizes.values())
        self._stage = runner.meter("tuning", total, total - sum(sizes[n] for n in self.remaining))

    def write(self, matrix: TunedMatrix, parts: Sequence[Bytes]) -> None:
        self._parts.write(matrix, parts)
        self._stage.advance(self._source_bytes(matrix))

    def read(self, matrix: TunedMatrix) -> list[Bytes]:
        return self._parts.read(matrix)

    def commit(self, layer: int) -> None:
        self._check()
        self._parts.commit(layer, self.layers[layer])

    def _source_bytes(self, matrix: TunedMatrix) -> int:
        return sum(span.size for n in matrix.numbers for span in self._work.recipe_for(n)[0])


Tuner = Callable[[Ledger], None]


class _CheckValues(msgspec.Struct, frozen=True, gc=False):
    """Makes no bytes. Hours of tuning should not end at a NaN."""

    encode: Encode

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        self.encode.checked_values(source, self.encode.own(data))
        return Tally()


def tune(
    work: Conversion,
    tuner: Tuner,
    folder: str,
    runner: Runner,
    fence: Fence,
    refuse_changed_source: Callable[[Iterable[str]], None],
) -> TunedParts:
    def check() -> None:
        fence.check()
        refuse_changed_source(work.source_files)

    # Any weight may bear on the result, so the journal has receipts for all of the source.
    receipts = read_journal(fence.folder, folder)
    unread = (number for number in work.reading_order() if number not in receipts)
    pieces = (Piece(n, r, _CheckValues(m), ()) for n in unread for r, m in [work.recipe_for(n)])
    done = sum(receipt.source_bytes for receipt in receipts.values())
    stage = runner.meter("checking the weights", work.source_bytes, done)
    with Journal(fence.folder, folder, refuse_changed_source) as journal:

        def record(made: Made) -> None:
            journal.add(made.receipts, (), made.source_files)

        scan(work.source, pieces, receipts, runner, stage, fence, record)

    source = combined_checksum(each for n in sorted(receipts) for each in receipts[n].read)
    parts = TunedParts(fence.folder, folder, work.layout, source)
    if (ledger := Ledger(work, parts, runner, check)).remaining:
        tuner(ledger)
    assert len(parts.pieces) == sum(len(m.numbers) for own in ledger.layers.values() for m in own)
    return parts
