"""--update: what a finished output needs after its source has changed."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace as with_fields
from functools import partial

from msgspec.structs import replace

from streamq.api.planner import Planned, Planner, plan_again, with_stages
from streamq.api.shared_source import SharedSource
from streamq.containers.checksums import checksum
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.audit.changes import has_other_config, unchanged_tensors
from streamq.engine.conversion import Conversion
from streamq.engine.job import Job, another_job
from streamq.engine.known_sources import Origin, origin_of
from streamq.engine.ownership import refuse_foreign_files, refuse_overlap
from streamq.engine.resume import earlier_identity, read_earlier
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.runner import Runner
from streamq.engine.stage import Stage
from streamq.engine.state.lock import locked
from streamq.engine.stores.finished import Finished, new_store
from streamq.engine.swap import swap_in, update_folder
from streamq.engine.update import Update
from streamq.engine.work import identity_changes
from streamq.engine.writing import Elsewhere
from streamq.errors import InputError, StreamqError, bulleted
from streamq.planning.metadata import refreshed
from streamq.planning.settings import AUTO, WITH_TOWER, Settings
from streamq.recipes.recipe import BUDGET
from streamq.sizes import format_size


def is_idle(planned: Planned) -> bool:
    return isinstance(planned.work, Update) and planned.work.is_idle


def plan_update(
    old: Finished,
    source: SharedSource,
    planner: Planner | None,
    resources: Resources,
    *,
    is_asked: bool = True,
    away: Collection[str] = (),
    elsewhere: Callable[[], Folder] | None = None,
) -> Planned:
    """Unless the update `is_asked` for, this refuses one that is not idle.

    `planner` has the command's options, if the command names this output. `away` are weight files
    that lie only `elsewhere`.
    """
    output, manifest = old.store.folder, old.manifest
    if not isinstance(output, LocalFolder) or old.store.has_file_per_part:
        raise InputError(
            f"{output.locate()} is a zarr store, which --update cannot replace in one step. "
            "`streamq export` it and update that, or give --restart."
        )
    settings = _settings_for(old, source, planner, is_asked)
    origin, imatrix = origin_of(manifest.checksum), source.imatrix
    imatrix = imatrix if imatrix and imatrix.checksum == settings.imatrix else None
    estimates = source.estimates_named(ascii(origin.results))
    plan = plan_again(source.checkpoint, settings, manifest, imatrix, source.model, estimates)
    whole = Conversion(plan)
    needs = plan.memory_needs(bool(away) or not isinstance(whole.source, LocalFolder))
    needs = with_fields(needs, bookkeeping=needs.bookkeeping + old.memory_needs(False).bookkeeping)
    _refuse_damage(old, away, is_asked)
    kept_in = elsewhere if away and elsewhere else partial(LocalFolder, output.root)
    with resources.runner(needs) as runner:
        runner.admit(whole.source, whole.source_files, None)
        unchanged = unchanged_tensors(old, origin, kept_in, whole, runner, source.hashes)
    work = Update(plan, old, unchanged)
    work.results = origin.results
    changed = sorted({weight.stored.name for weight in plan.model.weights} - unchanged)
    if work.is_idle:
        work.remember_results(manifest.checksum)
        return Planned(work, needs, resources, (), (), ())
    if not is_asked:
        changes = identity_changes(manifest.identity, plan.identity)
        changes = [f"the source's {name} holds other values" for name in changed] or changes
        changes = changes or [f"the source's {name} changed" for name in work.changed_files()]
        raise another_job(output, "finished", changes, can_update=True)
    _refuse_losses(old, work)
    has_chosen_codes = bool(settings.tuning or settings.calibration)
    if has_chosen_codes and not work.keeps_all:
        return _from_scratch(output, planner, changed)
    work.kept_in = kept_in()
    notes = [_what_is_redone(work, changed)]
    if not work.keeps_all:
        if settings.imatrix and not imatrix:
            raise InputError(
                f"{output.locate()} has weights to encode again, and was made with an importance "
                "matrix. Give that file with --imatrix."
            )
        notes += _recall(with_stages(work), origin)
    is_estimated = has_chosen_codes or "the version of the estimate" in plan.identity
    is_other = not work.keeps_all or has_other_config(old, origin, whole)
    work.is_outdated |= is_estimated and is_other
    warnings = []
    if planner and planner.has_budget and (excess := planner.excess(plan)) > 0:
        warnings.append(f"It keeps its mix, and so exceeds the budget by {format_size(excess)}.")
    return Planned(work, needs, resources, notes, warnings, ())


def _settings_for(
    old: Finished, source: SharedSource, planner: Planner | None, is_asked: bool
) -> Settings:
    stored = old.manifest.settings
    stored.check()
    given = planner.settings if planner else stored
    if planner and (changes := _other_options(stored, given, planner.has_budget)):
        raise another_job(old.store.folder, "finished", changes, can_update=False)
    has_shard_size = planner and planner.options.shard_size is not None
    given = replace(given, overrides=given.overrides or stored.overrides)
    settings = replace(
        stored,
        shard_size=(given if has_shard_size else stored).shard_size,
        overrides=given.overrides,
    )
    return refreshed(settings, given, source.checkpoint) if is_asked else settings


def _other_options(stored: Settings, given: Settings, has_budget: bool) -> list[str]:
    """Of those that bear on weights. What planning adds to them is left out."""

    def as_ordered(settings: Settings, is_budget: bool) -> dict[str, str]:
        tuning, calibration = settings.tuning, settings.calibration
        plain = replace(
            settings,
            method=stored.method if settings.method == AUTO else settings.method,
            shard_size=0,
            repack=stored.repack and settings.repack,
            recipes=tuple(recipe for recipe in settings.recipes if recipe.dialect != BUDGET),
            tuning=tuning and replace(tuning, checksum=""),
            calibration=calibration and replace(calibration, checksum=""),
            updates=tuple({WITH_TOWER} & {*stored.updates} & {*settings.updates}),
            card=None,
            imatrix_file=None,
            overrides=(),
        )
        return plain.as_options() | ({"--size or --bpw": "given"} if is_budget else {})

    had_budget, has_mix = (any(r.dialect == BUDGET for r in s.recipes) for s in (stored, given))
    return identity_changes(
        as_ordered(stored, had_budget), as_ordered(given, has_budget or has_mix)
    )


def _refuse_damage(old: Finished, away: Collection[str], is_asked: bool) -> None:
    """An update writes the small files anew, so it minds only the weights."""
    output, weights = old.store.folder, old.store.weight_files
    if problems := [
        f"{output.shown(name)}: {why}"
        for name, why in old.evident_problems().items()
        if name not in away and (name in weights or not is_asked)
    ]:
        raise StreamqError(
            f"{output.locate()} was finished, but has changed since:{bulleted(problems)}"
            "Mend it with `streamq verify OUT --source SRC --repair`, or add --restart."
        )


def _refuse_losses(old: Finished, work: Update) -> None:
    output = old.store.folder
    refuse_overlap(output, work.source, work.source_files, work.source_is_whole_folder)
    refuse_foreign_files(output, old.store.owned(), new_store(output, work).owned(), is_ours=True)
    for file in (file for file in old.manifest.files if not file.header_size):
        if (data := output.read_whole(file.name)) is None or checksum(data) == file.checksum:
            continue
        if file.name not in work.file_names or data != work.read_file(file.name):
            raise InputError(
                f"{output.locate(file.name)} has been edited, and the update would undo that. "
                "Move it away, and run the same command again."
            )


def _from_scratch(output: LocalFolder, planner: Planner | None, changed: list[str]) -> Planned:
    cause = f"{len(changed):,} tensor(s) of the source have changed, such as {changed[0]}"
    if not planner:
        raise InputError(
            f"{output.locate()} must be made anew, since {cause}. Add it to --make, with the "
            "options that made it."
        )
    planned = planner.outlined(update_folder(output), restart=True, measures=True)
    note = f"{cause}. Each layer's codes follow from those before it, so all are made again."
    return planned._replace(notes=[note, *planned.notes])


def _what_is_redone(work: Update, changed: list[str]) -> str:
    if work.keeps_all:
        return "No weight has changed, so none is encoded again."
    files = sorted({work.plan.model.checkpoint.tensors[name].file for name in changed})
    more = f" and {len(files) - 1:,} more file(s)" * (len(files) > 1)
    return (
        f"{len(changed):,} tensor(s) have changed in {files[0]}{more}, so "
        f"{work.layout.piece_count - len(work.kept):,} of {work.layout.piece_count:,} pieces are "
        "encoded again."
    )


def _recall(work: Conversion, origin: Origin) -> Iterator[str]:
    if isinstance(stage := work.plan.rounding.importance.tables, Stage):
        if stage.recall(origin.results.get(stage.name, "")):
            yield (
                "They get the importance that was stored with the job, from before the change. "
                "A fresh run would estimate it anew, and so give slightly other bytes."
            )
        else:
            yield (
                "This machine's cache does not hold the job's importance, so it is estimated "
                "anew for them. A fresh run would give the other pieces slightly other bytes too."
            )


@contextmanager
def replacing(output: Folder, old_checksum: str) -> Iterator[LocalFolder]:
    """Gives the folder for the new output, which takes the old one's place on exit."""
    assert isinstance(output, LocalFolder)
    with locked(output):
        now = read_earlier(output)
        if not isinstance(now, Finished) or now.manifest.checksum != old_checksum:
            raise StreamqError(
                f"Another run has changed {output.locate()} meanwhile. Run the same command again."
            )
        del now
        yield update_folder(output)
        swap_in(output)


def update_job(
    work: Conversion, folder: LocalFolder, runner: Runner, elsewhere: Elsewhere | None = None
) -> Job:
    """What an update for yet another state of the source has left is of no use."""
    job = Job(work, new_store(folder, work), runner, False, elsewhere)
    is_stamped = all(entry.stamp for entry in work.source_files.values())
    job.restart = not is_stamped or earlier_identity(folder) != job.identity
    return job
