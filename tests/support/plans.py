"""The whole plan behind a command, of which `streamq.plan` gives only a summary."""

from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.planning.plan import make_plan


def plan_order(source, order, strict=False):
    order.settings.check()
    return make_plan(read_checkpoint(find_source(source, None)), order, strict)
