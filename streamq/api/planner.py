"""From a command's options to its work: settings, source, codecs, method, layout, stages."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from streamq import notices
from streamq.api.shared_source import SharedSource
from streamq.checkpoints.card import README
from streamq.checkpoints.checkpoint import Checkpoint, read_checkpoint
from streamq.checkpoints.packings.as_affine import integers_as_affine
from streamq.checkpoints.source import download, streamed_if_too_large
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location
from streamq.engine.conversion import Conversion
from streamq.engine.disk import disk_needed
from streamq.engine.job import Job
from streamq.engine.peaks import Peaks
from streamq.engine.resume import earlier_identity
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.state.manifest import MANIFEST, Manifest
from streamq.engine.stores.finished import new_store
from streamq.errors import NEW_LINE, InputError
from streamq.families.matching import NoFamilyError
from streamq.families.nearest import family_file, nearest_family
from streamq.importance.imatrix import Imatrix, read_imatrix
from streamq.methods import choose_method, method_named, with_method_options
from streamq.methods.method import Inputs, NothingToRoundError
from streamq.models.weights import Model
from streamq.planning.decisions import make_outline, read_model
from streamq.planning.doubts import idle_job, is_idle
from streamq.planning.memory import MemoryNeeds
from streamq.planning.metadata import with_card, with_imatrix_file
from streamq.planning.options import Options, settings_from
from streamq.planning.plan import MOVES_INTEGERS, FittedPlan, Plan, make_plan
from streamq.planning.rounding import Rounding
from streamq.planning.settings import Settings
from streamq.planning.source_checks import refuse_untied_head
from streamq.planning.updates import as_begun
from streamq.results import NearbySize
from streamq.sizes import MiB

if TYPE_CHECKING:
    from streamq.budget.fitting import Fitting
    from streamq.importance.estimate import Estimate

_Result = TypeVar("_Result")


class Planned(NamedTuple):
    work: Conversion
    needs: MemoryNeeds
    resources: Resources
    notes: Sequence[str]  # Beside those of the plan.
    warnings: Sequence[str]
    nearby_sizes: Sequence[NearbySize]


class Planner:
    def __init__(
        self,
        options: Options,
        resources: Resources,
        shared: SharedSource | None = None,
        follows_source: bool = False,
    ) -> None:
        """Refuses what is wrong with the options alone. `fetch` a `shared` source before a job."""
        self._resources, self._is_new = resources, True
        self._checkpoint: Checkpoint | None = None
        self._shared, self._follows_source, self.options = shared, follows_source, options
        self.has_budget = bool(options.budget)
        imatrix = (shared or SharedSource(options)).imatrix
        settings, warnings = settings_from(options, imatrix.checksum if imatrix else None)
        if imatrix:
            counts = len(imatrix.entries), imatrix.chunk_count
            settings = with_imatrix_file(settings, imatrix.file, imatrix.datasets, *counts)
        self.settings = with_method_options(settings, options)
        self.settings.check()
        _require_imatrix(self.settings, imatrix)
        text = None
        if self.settings.tuning or self.settings.calibration:
            from streamq.forward.texts.text import Text  # Other jobs start sooner without it.

            text = Text(options.text, has_count=options.tokens is not None)
        self._inputs = Inputs(imatrix, text, tuple(warnings))
        if options.budget:
            from streamq.budget.limits import limit_from  # Other jobs start sooner without it.

            self._limit = limit_from(options.size, options.bpw, options.group_size)

    def as_ordered(self) -> Plan:
        """Whatever an output holds, and whatever the cap."""
        return _tunable(self._read(), self._plan).plan

    def outlined(self, output: Folder, restart: bool, measures: bool) -> Planned:
        """It writes nothing. Unless it `measures`, a budget gives its smallest plan."""
        if not restart:
            self._continue(output)

        def plan(checkpoint: Checkpoint) -> FittedPlan:
            if self.has_budget and not measures:
                return FittedPlan(self._fitting(checkpoint).smallest_plan())
            return self._plan(checkpoint, output)

        return self._fitted(output, _tunable(self._read(), plan))

    def allowed(self, plan: Plan) -> int:
        """By the budget, in bytes."""
        return self._limit.allowed(plan)

    def excess(self, plan: Plan) -> int:
        return self._limit.counted(plan) - self._limit.allowed(plan)

    def for_dry_run(self, output: Folder, continues: bool) -> Planned:
        if continues:
            self._continue(output)
        plan = functools.partial(self._plan, output=output)
        if (checkpoint := self._read()).source.needs_download:
            outlined = functools.partial(self._outlined, output=output)
            work = _tunable(checkpoint, outlined)
            checkpoint = self._with_room(checkpoint, work, output, has_output=continues)
        return self._fitted(output, _tunable(checkpoint, plan))

    def for_job(self, output: Folder, restart: bool) -> Planned:
        if not restart:
            self._continue(output)
        checkpoint = self._read()
        if checkpoint.source.needs_download or self.options.budget:
            survey = functools.partial(self._survey, output=output, restart=restart)
            work = _tunable(checkpoint, survey)
            if checkpoint.source.needs_download:
                checkpoint = self._with_room(checkpoint, work, output)
                for note in checkpoint.source.notes:  # Now, since the result may be hours away.
                    notices.tell(note)
            del work
        if checkpoint.source.needs_download:
            names = [*checkpoint.needed_files, *[README] * bool(self.settings.card)]
            local = download(checkpoint.source, self.options.revision, names)
            checkpoint = read_checkpoint(local)
        writes = restart or not output.stat(MANIFEST)
        plan = functools.partial(self._plan, output=output, writes=writes)
        return self._fitted(output, _tunable(checkpoint, plan))

    def nearest_family(self) -> tuple[str, list[str]] | None:
        """How the source differs from it, and the lines of a family file, where one would serve."""
        checkpoint = self._checkpoint
        if (
            not checkpoint
            or self.settings.family
            or self.settings.to not in ("mlx", "jang", "gguf")
        ):
            return None
        nearest = nearest_family(checkpoint)
        return (nearest.describe(), family_file(checkpoint, nearest)) if nearest else None

    @contextmanager
    def naming_the_nearest_family(self) -> Iterator[None]:
        try:
            yield
        except NoFamilyError as error:
            if not (start := self.nearest_family()):
                raise
            lead = "A file for --family to start from"
            lead += ", for the other targets:" if self.settings.to == "gguf" else ":"
            raise InputError(NEW_LINE.join([str(error), start[0], lead, "", *start[1]])) from None

    def _continue(self, output: Folder) -> None:
        if identity := earlier_identity(output):
            self.settings, self._is_new = as_begun(self.settings, identity), False
            self._inputs = self._inputs._replace(earlier=identity)

    def _read(self) -> Checkpoint:
        self._checkpoint = (self._shared or SharedSource(self.options)).checkpoint
        if self._shared:
            self._inputs = self._inputs._replace(estimates=self._shared.estimates_named(""))
        if self._is_new:
            self.settings = with_card(self.settings, self._checkpoint)
        return self._checkpoint

    def _model(self, checkpoint: Checkpoint) -> Model:
        model = (self._shared.model if self._shared else read_model)(checkpoint, self.settings)
        if self._is_new:  # An earlier job says for itself what has changed in its source.
            refuse_untied_head(model)
        return model

    def _plan(
        self, checkpoint: Checkpoint, output: Folder | None = None, writes: bool = False
    ) -> FittedPlan:
        if self.options.budget:
            return self._fitting(checkpoint).fit(self._resources, output if writes else None)
        outline = make_outline(self._model(checkpoint), self.settings)
        if self._is_new and is_idle(outline):
            raise idle_job(outline)
        plan_with = functools.cache(
            lambda rounding: make_plan(outline, rounding, self.options.strict)
        )

        def cap_needed(rounding: Rounding) -> str | None:
            if output is None or self._resources.memory is None:
                return None
            needs = _memory_needs(plan_with(rounding), output)
            least = (needs.on_dask_worker() if self._resources.is_cluster else needs).peak(1)
            return f"{-(-least // MiB)}MiB" if least > self._resources.cap() else None

        return FittedPlan(plan_with(choose_method(outline, self._inputs, cap_needed)))

    def _fitting(self, checkpoint: Checkpoint) -> "Fitting":
        from streamq.budget.fitting import Fitting

        model = self._model(checkpoint)
        return Fitting(model, self.settings, self._inputs, self._limit, self.options.strict)

    def _survey(self, checkpoint: Checkpoint, output: Folder, restart: bool) -> Conversion:
        """Refuses all that headers can show, before a download or a budget's measuring."""
        if self.options.budget:
            work = conversion_of(self._fitting(checkpoint).smallest_plan())
            if not earlier_identity(output):  # An earlier job can be held only against the mix.
                Job(work, new_store(output, work), ThreadRunner(1, None), False).survey()
            return work
        planned = self._fitted(output, self._plan(checkpoint, output))
        with planned.resources.runner(planned.needs) as runner:
            store = new_store(output, planned.work)
            Job(planned.work, store, runner, restart, None, self._follows_source).survey()
        return planned.work

    def _outlined(self, checkpoint: Checkpoint, output: Folder) -> Conversion:
        """From headers alone. For a budget, that is its smallest plan."""
        if self.options.budget:
            return conversion_of(self._fitting(checkpoint).smallest_plan())
        return conversion_of(self._plan(checkpoint, output).plan)

    def _with_room(
        self, checkpoint: Checkpoint, work: Conversion, output: Folder, has_output: bool = True
    ) -> Checkpoint:
        """Streamed, where the Hub's cache has no room for it beside the output."""
        needed = disk_needed(work, new_store(output, work), self._resources.is_cluster)
        if self.options.budget:
            needed += max(0, self._limit.allowed(work.plan) - work.output_bytes)
        if not has_output:
            output = LocalFolder(".")  # Where it would most likely go.
        elif isinstance(output, LocalFolder):
            needed = max(0, needed - output.used_bytes())
        source = streamed_if_too_large(checkpoint.source, checkpoint.needed_files, output, needed)
        return replace(checkpoint, source=source)

    def _fitted(self, output: Folder, fitted: FittedPlan) -> Planned:
        plan, notes, program, nearby = fitted
        work, needs, resources = conversion_of(plan), _memory_needs(plan, output), self._resources
        needs = replace(needs, program=max(needs.program, program))
        for stage in work.stages:
            needs, resources = stage.fit(needs, resources, output)
        warnings = [warning for stage in work.stages for warning in stage.warnings]
        return Planned(work, needs, resources, notes, warnings, nearby)


def conversion_of(plan: Plan) -> Conversion:
    return with_stages(Conversion(plan))


def with_stages(work: Conversion) -> Conversion:
    peaks = [Peaks(work)] if work.scale_groups else []
    work.stages = [*peaks, *method_named(work.settings.method).stages(work)]
    return work


def plan_again(
    checkpoint: Checkpoint,
    settings: Settings,
    manifest: Manifest | None,
    imatrix: Imatrix | None,
    read: Callable[[Checkpoint, Settings], Model] = read_model,
    estimates: "dict[str, Estimate] | None" = None,
) -> Plan:
    """The plan of a finished job, from the settings that it stored."""
    if settings.tuning and not (manifest and MOVES_INTEGERS in manifest.identity):
        checkpoint = integers_as_affine(checkpoint)
    outline = make_outline(read(checkpoint, settings), settings)
    inputs = Inputs(imatrix, earlier=manifest.identity if manifest else {}, estimates=estimates)
    return make_plan(outline, choose_method(outline, inputs))


def imatrix_again(settings: Settings, path: Location | None, encodes: bool) -> Imatrix | None:
    """That of a finished job. Only encoding needs it."""
    imatrix = None if path is None else read_imatrix(path)
    if imatrix and imatrix.checksum != settings.imatrix:
        raise InputError(
            f"{imatrix.path} is not the importance data that this output was made with. "
            + ("Give that file." if settings.imatrix else "It had none: leave out --imatrix.")
        )
    if encodes:
        _require_imatrix(settings, imatrix)
    return imatrix


def _require_imatrix(settings: Settings, imatrix: Imatrix | None) -> None:
    if settings.imatrix and not imatrix:
        raise InputError(
            "That run used an importance matrix, of which its manifest holds only a checksum. "
            "Give the file with --imatrix."
        )


def _tunable(checkpoint: Checkpoint, step: Callable[[Checkpoint], _Result]) -> _Result:
    """Where repacking a source's integers leaves nothing to tune, they are encoded anew."""
    try:
        return step(checkpoint)
    except NothingToRoundError:
        if (affine := integers_as_affine(checkpoint)) is checkpoint:
            raise
    return step(affine)


def _memory_needs(plan: Plan, output: Folder) -> MemoryNeeds:
    source = plan.model.checkpoint.source
    is_streamed = not (isinstance(source.folder, LocalFolder) or source.needs_download)
    return plan.memory_needs(is_streamed or not isinstance(output, LocalFolder))
