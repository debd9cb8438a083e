"""Joins tuning, which needs the `quality` extra, to a job, which knows nothing of torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace as changed

from streamq import defaults
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.checksums import checksum
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import local_path
from streamq.engine.runners.resources import Resources
from streamq.planning.memory import PROGRAM, MemoryNeeds
from streamq.planning.order import Order
from streamq.planning.plan import Plan, make_plan

if TYPE_CHECKING:
    from streamq.engine.tuned_stage import Tuner


class Equipment(NamedTuple):
    tuner: "Tuner | None"
    resources: Resources
    needs: MemoryNeeds
    warnings: Sequence[str] = ()


def plan_with_text(checkpoint: Checkpoint, order: Order, strict: bool) -> Plan:
    """The text is read only once all that can be refused without it has been."""
    planned = make_plan(checkpoint, order, strict)
    if order.text is None:
        return planned
    return make_plan(checkpoint, with_tokens(order, planned), strict)


def with_tokens(order: Order, plan: Plan) -> Order:
    """The tokens are part of a job's identity; the text's name and its unread rest are not."""
    from streamq.api.quality.model_pass import check_requirements  # Other jobs start sooner so.

    assert plan.tuned and order.settings.tuning and order.text is not None
    check_requirements(order.text)
    from streamq.forward.tokens import text_sequences

    tuning, path = order.settings.tuning, local_path(order.text)
    tokens, warnings = text_sequences(plan.tuned.model, path, tuning.tokens, defaults.CONTEXT)
    tuning = changed(tuning, checksum=checksum(tokens.astype("<i8").tobytes()))
    settings = changed(order.settings, tuning=tuning)
    return order._replace(settings=settings, tokens=tokens, warnings=(*order.warnings, *warnings))


def equip(plan: Plan, resources: Resources, needs: MemoryNeeds, output: Folder) -> Equipment:
    """Refuses a model that cannot be run, or a cap that is too small, before any weight is read."""
    if not plan.tuned:
        return Equipment(None, resources, needs)
    from streamq.methods.tune.model import ModelTuner

    cap = resources.cap()
    tuner = ModelTuner(
        plan,
        cap,
        needs.peak(1) - PROGRAM,  # That much of the job's need is there already.
        threads=None if resources.is_cluster else resources.workers,
        spill_folder=output.root if isinstance(output, LocalFolder) else None,
    )
    if not resources.is_cluster:  # The default cap follows what is free, so it is taken once.
        resources = replace(resources, memory=cap)
    # torch stays in the driver while it writes, and its allocator may keep what tuning took.
    bookkeeping = needs.bookkeeping + tuner.peak - needs.peak(1)
    return Equipment(tuner, resources, replace(needs, bookkeeping=bookkeeping), tuner.warnings)
