"""From a source and an order to a plan within a budget."""

from collections.abc import Callable

from streamq.api.tuning import with_tokens
from streamq.budget.fitting import Fitted, Fitting
from streamq.budget.limits import limit_from
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.source import Source, download
from streamq.containers.folder import Folder
from streamq.engine.conversion import Conversion
from streamq.engine.earlier import earlier_method
from streamq.engine.job import Job
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stores.finished import new_store
from streamq.planning.given_options import Options
from streamq.planning.order import Order


class BudgetPlanner:
    def __init__(
        self, given: Options, revision: str | None, strict: bool, resources: Resources
    ) -> None:
        self._limit = limit_from(given.size, given.bpw, given.group_size)
        self._revision, self._strict, self._resources = revision, strict, resources

    def fit(
        self,
        checkpoint: Checkpoint,
        order: Order,
        output: Folder | None,
        read: Callable[[Source], Checkpoint],
    ) -> Fitted:
        """A job gives its `output`. It needs a Hub model's files anyway, and measures on those."""
        if output is not None:
            work = Conversion(self._fitting(checkpoint, order).smallest_plan())
            if earlier_method(output) is None:  # An earlier job can be held only against the mix.
                Job(work, new_store(output, work), ThreadRunner(1, None), False).survey()
            del work
            if checkpoint.source.needs_download:
                local = download(checkpoint.source, self._revision, checkpoint.needed_files)
                checkpoint = read(local)
        if order.text is not None:
            order = with_tokens(order, self._fitting(checkpoint, order).smallest_plan())
        return self._fitting(checkpoint, order).fit(self._resources)

    def _fitting(self, checkpoint: Checkpoint, order: Order) -> Fitting:
        return Fitting(checkpoint, order, self._limit, self._strict)
