"""From a source and an order to a plan, within a budget if there is one."""

from streamq.api.tuning import plan_with_text, with_tokens
from streamq.budget.fitting import Fitted, Fitting
from streamq.budget.limits import Limit
from streamq.containers.folder import Folder
from streamq.containers.locations import Location
from streamq.engine.conversion import Conversion
from streamq.engine.job import Job, earlier_method
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stores.new_store import new_store
from streamq.models.checkpoint import read_checkpoint
from streamq.models.source import download, find_source
from streamq.planning.order import Order


def plan_within(
    source: Location,
    revision: str | None,
    order: Order,
    strict: bool,
    limit: Limit | None,
    resources: Resources,
    output: Folder | None = None,
) -> Fitted:
    """A job gives its `output`. It needs a Hub model's files anyway, so it measures on those."""
    checkpoint = read_checkpoint(find_source(source, revision))
    if limit is None:
        return Fitted(plan_with_text(checkpoint, order, strict), [])
    if output is not None:
        work = Conversion(Fitting(checkpoint, order, limit, strict).smallest_plan())
        if earlier_method(output) is None:  # An earlier job can be held only against the mix.
            Job(work, new_store(output, work), ThreadRunner(1, None), False).survey()
        del work
        if checkpoint.source.needs_download:
            local = download(checkpoint.source, revision, checkpoint.needed_files)
            checkpoint = read_checkpoint(local)
    if order.text is not None:
        order = with_tokens(order, Fitting(checkpoint, order, limit, strict).smallest_plan())
    return Fitting(checkpoint, order, limit, strict).fit(resources)
