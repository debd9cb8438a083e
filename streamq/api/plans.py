"""From a source and an order to a plan, and what can be said of it without a job."""

import os
from typing import Any

from streamq.api.planner import Planner
from streamq.containers.locations import Location
from streamq.engine.runners.resources import Resources
from streamq.errors import explained_os_errors
from streamq.planning import summary
from streamq.planning.folding import fold_decisions
from streamq.planning.remarks import folding_warnings
from streamq.recipes.dialects import native
from streamq.recipes.presets import PRESETS
from streamq.results import (
    Presets,
    RecipeText,
)


def recipe(source: Location, **options: Any) -> RecipeText:
    """What the options of `quantize` come to for this source, as a short recipe to edit."""
    resources = Resources(
        options.get("memory"), options.get("workers"), progress=options.get("progress")
    )
    with explained_os_errors(os.fspath(source)):
        planned = Planner({"source": source, **options}, resources).as_ordered().plan
    folded = fold_decisions(planned.decisions, planned.settings.to)
    return RecipeText(native.write(folded), summary.warnings(planned) + folding_warnings(planned))


def presets() -> Presets:
    return Presets(PRESETS)
