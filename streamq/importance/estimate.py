"""Importance from the weights alone: probe tokens cross the model, and each layer leaves a file."""

import functools
import math
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.dtypes import ITEM_SIZES, Floats, widen
from streamq.containers.folder import Folder, Span
from streamq.engine.known_sources import keep_result, kept_result
from streamq.engine.runners.runner import Pending, Result
from streamq.engine.stage import ChangedSourceError, Stage, Steps, Workspace
from streamq.errors import InputError, StreamqError
from streamq.families.arithmetic import probing
from streamq.families.arithmetic.blocks import blocks_of
from streamq.families.arithmetic.layer import PROBES, WINDOW, Block, ProbedLayer, State, Threads
from streamq.importance.imatrix_names import ImatrixNames, ImatrixSlot
from streamq.importance.layer_files import (
    VERSION,
    LayerFile,
    are_plausible,
    pack,
    unpack,
    without_probes,
)
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.planning.memory import EACH_KERNEL, LEAST_FOR_TASK
from streamq.planning.rounding import ImportanceRow, key_of
from streamq.sizes import MiB

_LABEL = "estimating importance"
_REFUSAL = (
    "whose importance was estimated from other weights than the source has now. Undo the change, "
    "choose another output, or add --restart to replace that job."
)
_MOST_THREADS = 4  # On the driver, for the probes' own arithmetic.
_CACHED_READS, _BYTES_AT_ONCE = 16, 2**16 - 1  # So few bytes are copied, and not mapped.
_EMPTY = combined_checksum([])  # Its checksum before the first layer.
_THIS_RUN = uuid.uuid4().hex
_NOT_MULTIPLIED = (Role.EMBEDDING, Role.HEAD, Role.PARAMETER)


class Estimate(Stage):
    """It resumes by layer. Once run, it holds only offsets and checksums of its files."""

    name = "estimate"

    def __init__(self, model: Model, names: ImatrixNames) -> None:
        self._checkpoint, self._blocks = model.checkpoint, blocks_of(model)
        self._slots = {
            number: {key: slot for key, w in block.measured.items() if (slot := names.slot_of(w))}
            for number, block in self._blocks.items()
        }
        self.entries = {slot.name for slots in self._slots.values() for slot in slots.values()}
        self._rows: dict[str, tuple[Span, list[str]]] = {}  # The first, and the checksum of each.
        self._implausible: dict[str, set[int]] = {}
        self._files = {n: f"{'head' if n is None else n}.bin" for n in self._blocks}
        self._recalled: str | None = None
        self._states: list[str] = []  # Its checksum after each layer.
        self._workspace: Workspace
        self._read: Callable[[Span, tuple[str, ...]], Floats]
        self.is_shared = False  # By several jobs. It then runs only once.

    @functools.cached_property
    def origin(self) -> str:
        """Equal for equal estimates, as far as the source's stamps can tell."""
        weights = (w for b in self._blocks.values() for own in b.weights.values() for w in own)
        read = checksum(ascii([(key_of(w), w.stored.dtype, w.add) for w in weights]).encode())
        is_stamped = all(entry.stamp for entry in self._checkpoint.weight_files.values())
        source = self._source() if is_stamped else str(id(self._checkpoint.tensors)) + _THIS_RUN
        return combined_checksum([str(VERSION), source, read, ascii(self._slots)])

    def _source(self) -> str:
        # Two fine-tunes have the same headers, so a file that was touched starts the pass afresh.
        files = sorted((name, e.size, e.stamp) for name, e in self._checkpoint.weight_files.items())
        return checksum(ascii((files, self._checkpoint.config)).encode())

    def memory(self) -> int:
        """The most that it adds to the job, with its two kernels."""
        each = (_bytes_for(block, self._slots[number]) for number, block in self._blocks.items())
        return 2 * EACH_KERNEL + max(each)

    def stored_bytes(self) -> int:
        """Roughly, since some families have several streams of probes."""
        slots = (slot for own in self._slots.values() for slot in own.values())
        width = max(w.shape[-1] for own in self._blocks[None].weights.values() for w in own)
        return sum(2 * s.matrices * s.columns for s in slots) + 4 * PROBES * width * len(
            self._slots
        )

    @property
    def checksum(self) -> str:
        """Of the names and values alone."""
        rows = sorted(self._rows.items())
        return combined_checksum(f"{name}={combined_checksum(own)};" for name, (_, own) in rows)

    def row(self, entry: str, matrix: int) -> ImportanceRow:
        first, checksums = self._rows[entry]
        if matrix in self._implausible.get(entry, ()):
            return np.ones(first.size // 2, np.float32).copy
        # Neighbouring experts' rows are read together.
        start = matrix - matrix % (most := max(1, _BYTES_AT_ONCE // first.size))
        expected = tuple(checksums[start : start + most])
        span = Span(first.file, first.offset + start * first.size, len(expected) * first.size)
        if self._is_sent:  # Only the driver may be able to read the files.
            own: Floats = self._read(span, expected)[matrix - start]
            return own.copy
        return lambda: self._read(span, expected)[matrix - start].copy()

    def keep(self) -> str:
        name, files = self._recalled or self.origin, () if self._recalled else self._files.values()
        keep_result(name, ((f, without_probes(self._workspace.load(f), name)) for f in files))
        self._recalled = name
        return name

    def recall(self, name: str) -> bool:
        if not self._rows and all(self._kept_layer(name, number) for number in self._files):
            self._recalled = name
        return self._recalled == name

    def _kept_layer(self, name: str, number: int | None) -> bytes | None:
        data = kept_result(name).read_whole(self._files[number]) or b""
        tables = file.tables if (file := unpack(data, name)) else None
        wanted = {slot.name: (slot.matrices, slot.columns) for slot in self._slots[number].values()}
        if tables is None or wanted != {n: (t.matrices, t.columns) for n, t in tables.items()}:
            return None
        return data

    def run(self, workspace: Workspace) -> None:
        self._is_sent = workspace.runner.sends_tasks
        if self.is_shared and self._rows:
            self._pinned(workspace)
            self._pin(workspace)
        else:
            steps = _Pass(self, workspace)
            try:
                steps.catch_up(lambda: False)
            finally:
                steps.stop()

    def begin(self, workspace: Workspace) -> Steps | None:
        if self.is_shared or self._recalled:
            return super().begin(workspace)
        self._is_sent = workspace.runner.sends_tasks
        if (steps := _Pass(self, workspace)).used is None:
            self._pin(workspace)  # An update copies pieces before any step.
        # The layers that finished pieces used must prove to be the same, before any more are made.
        steps.catch_up(lambda: steps.used is None or steps.used in self._states)
        return steps

    def _pinned(self, workspace: Workspace) -> str | None:
        """The state that finished pieces used. If that is lost, they are made again."""
        if (used := workspace.pinned()) is not None and len(used) != len(_EMPTY):
            workspace.drop_pieces()
        return workspace.pinned()

    def _pin(self, workspace: Workspace) -> None:
        workspace.pin(self._states[-1], _REFUSAL, self._states)

    def _kept_file(self, workspace: Workspace, number: int | None) -> LayerFile:
        """It copies it, since another job may clear the cache meanwhile."""
        assert self._recalled
        name, data = self._files[number], self._kept_layer(self._recalled, number) or b""
        if not (file := unpack(data, self._recalled)):
            raise StreamqError(
                f"{kept_result(self._recalled).locate(name)} changed while it was being read. Run "
                "the same command again."
            )
        workspace.store(name, data)
        return file

    def _add(self, name: str, file: LayerFile) -> None:
        for entry, table in file.tables.items():
            size = 2 * table.columns
            rows = file.body[table.offset :][: table.matrices * size].reshape(-1, size)
            first = Span(name, file.start + table.offset, size)
            self._rows[entry] = first, [checksum(row) for row in rows]
            values = widen(rows.ravel(), "BF16").reshape(len(rows), -1)
            if (odd := np.flatnonzero(~are_plausible(values))).size:
                self._implausible[entry] = set(odd.tolist())
        self._states.append(self.checksum)
        if self._implausible:
            self.warnings = [
                f"The estimate of importance overflowed or vanished for {len(self._implausible):,} "
                f"tensor(s), such as {next(iter(self._implausible))}, so their columns all count "
                "the same. Check that the source model works, or give --imatrix."
            ]


class _Pass(Steps):
    """The layers in order, and then what lies outside them."""

    def __init__(self, estimate: Estimate, workspace: Workspace) -> None:
        self._estimate, self._workspace = estimate, workspace
        self.count, self.done, self._is_stopped = len(estimate._blocks), 0, False
        self._steps = {
            weight.stored.name: number
            for number, block in estimate._blocks.items()
            if number is not None
            for key in block.measured
            for weight in block.weights[key]
        }
        self._source, self.used = estimate._source(), estimate._pinned(workspace)
        self._outer: ProbedLayer | None = None
        self._state: State = {}
        self._submitted: list[Pending[object]] = []
        self._pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="probes")
        estimate._workspace, estimate._states = workspace, [_EMPTY]
        estimate._read = functools.lru_cache(_CACHED_READS)(
            functools.partial(_read_rows, workspace)
        )
        if not all(entry.stamp for entry in workspace.source_files.values()):
            workspace.clear()  # Nothing would show that its files are stale.

    def step_of(self, weight: Weight) -> int:
        return self._steps.get(weight.stored.name, self.count - 1)

    def stop(self) -> None:
        self._is_stopped = True
        for pending in list(self._submitted):
            pending.cancel()
        self._pool.shutdown(wait=False)

    def catch_up(self, is_far_enough: Callable[[], bool]) -> None:
        """Layers that are stored show no progress."""
        size, meter = sum(entry.size for entry in self._workspace.source_files.values()), None

        def show() -> None:
            nonlocal meter
            meter = meter or self._workspace.runner.meter(
                _LABEL, size, size * self.done // self.count
            )

        while self.done < self.count and not is_far_enough():
            self.take(self._workspace.source, show)
            if meter:
                meter.advance(size * self.done // self.count - size * (self.done - 1) // self.count)

    @np.errstate(all="ignore")
    def take(self, source: Folder, before_work: Callable[[], None] = lambda: None) -> None:
        estimate, workspace = self._estimate, self._workspace
        number = None if self.done == self.count - 1 else self.done
        if estimate._recalled:
            file = estimate._kept_file(workspace, number)
        else:
            file = self._cross(number, source, before_work)
        estimate._add(estimate._files[number], file)
        self._state, self.done = file.state, self.done + 1
        try:
            workspace.check()
        except ChangedSourceError:
            workspace.clear()  # The file may be swapped back.
            raise
        if self.used is None or self.used in estimate._states or number is None:
            estimate._pin(workspace)

    def _cross(
        self, number: int | None, source: Folder, before_work: Callable[[], None]
    ) -> LayerFile:
        estimate, workspace = self._estimate, self._workspace
        runner, name = workspace.runner, estimate._files[number]
        threads = Threads(
            self._pool, min(runner.driver_threads, _MOST_THREADS), self._submit, runner.slots
        )
        if not self._outer:
            self._outer = ProbedLayer(workspace.source, estimate._blocks[None], threads)
            self._state = probing.enter(self._outer)
        probes = (checksum(values.tobytes()) for values in self._state.values())
        origin = combined_checksum([self._source, workspace.path(name), *probes])
        if file := unpack(workspace.load(name), origin):
            return file
        before_work()
        if number is None:
            state = probing.leave(layer := self._outer, self._state)
        else:
            layer = ProbedLayer(source, estimate._blocks[number], threads)
            state = probing.cross(layer, self._state)
        workspace.store(
            name, data := pack(origin, estimate._slots[number], layer.importance, state)
        )
        file = unpack(data, origin)
        assert file
        return file

    def _submit(self, task: Callable[[], Result]) -> Pending[Result]:
        pending = self._workspace.runner.submit(task)
        self._submitted = [*(each for each in self._submitted if not each.done()), pending]
        if self._is_stopped:
            pending.cancel()
        return pending


def _read_rows(workspace: Workspace, span: Span, expected: tuple[str, ...]) -> Floats:
    data = workspace.read(span)
    if tuple(map(checksum, data.reshape(len(expected), -1))) != expected:
        raise InputError(
            f"{workspace.locate(span.file)} has changed since it was written. "
            "Run the same command again, which computes it anew."
        )
    return widen(data, "BF16").reshape(len(expected), -1)


def _bytes_for(block: Block, slots: Mapping[str, ImatrixSlot]) -> int:
    """The factors are measured on layers of the largest models, with a margin."""
    kinds = [weights[0] for weights in block.weights.values()]
    read = [w for w in kinds if len(w.shape) > 1 and w.spec.role not in _NOT_MULTIPLIED]
    widths = (math.prod(w.shape[:-2]) * max(w.shape[-2:]) for w in read)
    activations = 4 * PROBES * max(widths, default=0)
    rows = 4 * sum(slot.matrices * slot.columns for slot in slots.values())
    window = min(WINDOW, max((math.prod(w.shape) for w in read), default=0))
    copies = 2 if any(w.is_quantized or w.strides for w in read) else 1
    each_thread = copies * window * max(ITEM_SIZES[w.stored.dtype] for w in read or kinds)
    if experts := block.weights.get("expert_down"):  # Each thread has an expert's activations.
        each_thread += 4 * PROBES * (2 * experts[0].shape[0] + 6 * experts[0].shape[1])
    # Its tasks take the place of the job's, and seldom need more.
    beyond_tasks = _MOST_THREADS * max(0, each_thread - LEAST_FOR_TASK)
    return 4 * activations + rows + beyond_tasks + 16 * MiB
