"""From a source and an order to a plan, and what can be said of it without a job."""

import os
from typing import Any

from streamq.api.tuning import with_tokens
from streamq.containers.locations import Location
from streamq.errors import explained_os_errors
from streamq.models.checkpoint import Checkpoint, read_checkpoint
from streamq.models.source import find_source
from streamq.planning import summary
from streamq.planning.folding import fold_decisions
from streamq.planning.order import Order, order_from
from streamq.planning.plan import Plan, make_plan
from streamq.planning.remarks import folding_warnings
from streamq.recipes.dialects import native
from streamq.recipes.presets import PRESETS
from streamq.results import (
    Presets,
    RecipeText,
)


def plan_order(
    source: Location,
    revision: str | None,
    order: Order,
    strict: bool,
    default_revision: str | None = None,
) -> Plan:
    order.settings.check()
    checkpoint = read_checkpoint(find_source(source, revision, default_revision))
    return plan_checkpoint(checkpoint, order, strict)


def plan_checkpoint(checkpoint: Checkpoint, order: Order, strict: bool) -> Plan:
    planned = make_plan(checkpoint, order, strict)
    if order.text is None:
        return planned
    return make_plan(checkpoint, with_tokens(order, planned), strict)


def recipe(source: Location, *, revision: str | None, strict: bool, **options: Any) -> RecipeText:
    """What the options of `quantize` come to for this source, as a short recipe to edit."""
    with explained_os_errors(os.fspath(source)):
        planned = plan_order(source, revision, order_from({"source": source, **options}), strict)
    folded = fold_decisions(planned.decisions, planned.settings.to)
    return RecipeText(native.write(folded), summary.warnings(planned) + folding_warnings(planned))


def presets() -> Presets:
    return Presets(PRESETS)
