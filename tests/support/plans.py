"""The whole plan behind a command, of which `streamq.plan` gives only a summary."""

from streamq.api.planner import Planner
from streamq.engine.runners.resources import Resources
from streamq.planning import updates
from streamq.planning.options import Options


def plan_of(source, **options):
    return Planner(Options(source, **options), Resources()).as_ordered()


def settings_of(**options):
    return Planner(Options("unread", **options), Resources()).settings


def without_update(patch, update):
    """New jobs choose as they did before that update."""
    offered = updates.offered
    patch.setattr(
        updates, "offered", lambda *given: tuple(n for n in offered(*given) if n != update)
    )
