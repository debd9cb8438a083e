"""Reads pieces of the source only for their receipts."""

from collections.abc import Callable, Iterable

from streamq.containers.folder import Folder
from streamq.engine.makers import Piece
from streamq.engine.runners.runner import Runner, Stage
from streamq.engine.sinks import Discard
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipts
from streamq.engine.tasks import Made, MakePieces, batches


def scan(
    source: Folder,
    pieces: Iterable[Piece],
    receipts: Receipts,
    runner: Runner,
    stage: Stage,
    fence: Fence | None,
    record: Callable[[Made], None],
) -> None:
    def collect(made: Made) -> None:
        receipts.update((receipt.piece, receipt) for receipt in made.receipts)
        record(made)
        stage.advance(sum(receipt.source_bytes for receipt in made.receipts))

    groups = batches(pieces, lambda piece: piece.size, runner.task_bytes)
    runner.run((MakePieces(source, group, Discard(), fence) for group in groups), collect)
