"""Makes pieces apart from a job's writing: only for their receipts, or for a repair."""

from collections.abc import Callable, Iterable

from streamq.containers.folder import Folder
from streamq.engine.makers import Piece
from streamq.engine.runners.runner import Meter, Runner
from streamq.engine.sinks import Discard, Sink
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipts
from streamq.engine.tasks import Made, MakePieces, batches


def scan(
    source: Folder,
    pieces: Iterable[Piece],
    receipts: Receipts,
    runner: Runner,
    stage: Meter,
    fence: Fence | None = None,
    record: Callable[[Made], None] = lambda _: None,
    sink: Sink | None = None,
) -> None:
    """What goes to a `sink` is synced before its receipt is given."""

    def collect(made: Made) -> None:
        receipts.update((receipt.piece, receipt) for receipt in made.receipts)
        record(made)
        stage.advance(sum(receipt.source_bytes for receipt in made.receipts))

    groups = batches(pieces, lambda piece: piece.size, runner.task_bytes)
    tasks = (MakePieces(source, g, sink or Discard(), fence, sync=bool(sink)) for g in groups)
    runner.run(tasks, collect)
