"""Brings estimated importance to the pieces."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.engine.makers import ImportanceRow
from streamq.engine.runners.runner import Runner
from streamq.importance.imatrix import ImatrixRow
from streamq.models.weights import Model
from streamq.planning.importance import EstimatedRow

if TYPE_CHECKING:
    from streamq.engine.estimate import Estimate


class _SentRow(msgspec.Struct, frozen=True):
    values: Floats

    def read(self) -> Floats:
        return self.values


class RowOfEstimate(msgspec.Struct, frozen=True):
    estimate: "Estimate | None"  # None in a piece that is only hashed, measured or compared.
    place: EstimatedRow

    def read(self) -> Floats:
        assert self.estimate
        return self.estimate.row(*self.place)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the values, since the estimate is the driver's."""
        return (_SentRow, (self.read(),)) if self.estimate else (type(self), (None, self.place))


def readable(row: ImatrixRow | EstimatedRow, estimate: "Estimate | None") -> ImportanceRow:
    return RowOfEstimate(estimate, row) if isinstance(row, EstimatedRow) else row


def estimate(
    model: Model,
    runner: Runner,
    folder: Folder | None = None,
    subfolder: str = "",
    after_layer: Callable[[], None] = lambda: None,
) -> "Estimate":
    from streamq.engine.estimate import estimate_importance

    size = sum(entry.size for entry in model.checkpoint.weight_files.values())
    stage, shown = runner.meter("estimating importance", size), 0

    def on_layer(done: int, total: int) -> None:
        nonlocal shown
        after_layer()
        stage.advance(step := size * done // total - shown)
        shown += step

    return estimate_importance(model, folder, subfolder, runner.driver_threads, on_layer)
