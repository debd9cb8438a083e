"""The stage before encoding, for codecs with a scale that whole tensors share: their peaks."""

import math
from collections import defaultdict
from collections.abc import Callable

from streamq.engine.conversion import Conversion
from streamq.engine.makers import FindPeak, Piece
from streamq.engine.runners.runner import Runner
from streamq.engine.scanning import scan
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipts
from streamq.engine.tasks import Made


def measure_peaks(
    work: Conversion,
    receipts: Receipts,
    runner: Runner,
    fence: Fence | None = None,
    record: Callable[[Made], None] = lambda _: None,
) -> dict[int, float]:
    """By tensor. `receipts` has the pieces that were measured before, and gets the rest."""
    layout = work.layout
    tensor_of = {n: i for group in work.plan.scale_groups for i in group for n in layout.numbers(i)}

    def piece(number: int) -> Piece:
        reads, maker = work.recipe_for(number)
        return Piece(number, reads, FindPeak(maker), ())

    remaining = [n for n in work.reading_order() if n in tensor_of and n not in receipts]
    stage = runner.meter("measuring", sum(piece(number).size for number in remaining))
    scan(work.source, map(piece, remaining), receipts, runner, stage, fence, record)
    peaks: dict[int, float] = defaultdict(float)
    for number, index in tensor_of.items():
        peaks[index] = max(peaks[index], math.sqrt(receipts[number].squared_values))
    return peaks
