"""Importance from the weights alone: probe tokens cross the model, and each layer leaves a file."""

import functools
import math
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.dtypes import ITEM_SIZES, Floats, widen
from streamq.containers.folder import Span
from streamq.engine.known_sources import keep_result, kept_result
from streamq.engine.stage import ChangedSourceError, Stage, Workspace
from streamq.errors import InputError, StreamqError
from streamq.families.arithmetic import probing
from streamq.families.arithmetic.blocks import blocks_of
from streamq.families.arithmetic.layer import PROBES, WINDOW, Block, ProbedLayer, Threads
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
from streamq.models.weights import Model
from streamq.planning.memory import EACH_KERNEL, LEAST_FOR_TASK
from streamq.planning.rounding import ImportanceRow, key_of
from streamq.sizes import MiB

_LABEL = "estimating importance"
_MOST_THREADS = 4  # They outrun a disk.
_CACHED_ROWS = 32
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
        span = Span(first.file, first.offset + matrix * first.size, first.size)
        if self._is_sent:  # Only the driver may be able to read the files.
            return self._read(span, checksums[matrix]).copy
        return lambda: self._read(span, checksums[matrix]).copy()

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
        self._is_sent = workspace.runner.is_cluster
        if not (self.is_shared and self._rows):
            self._find(workspace)
        workspace.pin(
            self.checksum,
            "whose importance was estimated from other weights than the source has now. Undo the "
            "change, choose another output, or add --restart to replace that job.",
        )

    def _find(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._read = functools.lru_cache(_CACHED_ROWS)(functools.partial(_read_row, workspace))
        if not all(entry.stamp for entry in workspace.source_files.values()):
            workspace.clear()  # Nothing would show that its files are stale.
        threads = min(workspace.runner.driver_threads, _MOST_THREADS)
        pool = ThreadPoolExecutor(threads, thread_name_prefix="streamq")
        try:
            if self._recalled:
                self._take_kept(workspace, self._recalled)
            else:
                with np.errstate(all="ignore"):
                    self._cross_layers(workspace, pool, threads)
        finally:
            pool.shutdown(wait=True, cancel_futures=True)
        if self._implausible:
            self.warnings = [
                f"The estimate of importance overflowed or vanished for {len(self._implausible):,} "
                f"tensor(s), such as {next(iter(self._implausible))}, so their columns all count "
                "the same. Check that the source model works, or give --imatrix."
            ]

    def _take_kept(self, workspace: Workspace, name: str) -> None:
        """It copies them, since another job may clear the cache meanwhile."""
        for number, file in self._files.items():
            if not (layer := unpack(data := self._kept_layer(name, number) or b"", name)):
                raise StreamqError(
                    f"{kept_result(name).locate(file)} changed while it was being read. Run the "
                    "same command again."
                )
            workspace.store(file, data)
            self._add(file, layer)

    def _cross_layers(self, workspace: Workspace, pool: ThreadPoolExecutor, threads: int) -> None:
        checkpoint, shared = self._checkpoint, Threads(pool, threads)
        layers = {
            n: ProbedLayer(workspace.source, block, shared) for n, block in self._blocks.items()
        }
        size, count = sum(entry.size for entry in checkpoint.weight_files.values()), len(layers)
        source = self._source()
        state, meter = probing.enter(layers[None]), None  # Stored layers show no progress.
        for done, number in enumerate([*range(count - 1), None]):
            layer, name = layers.pop(number), self._files[number]
            probes = (checksum(values.tobytes()) for values in state.values())
            origin = combined_checksum([source, workspace.path(name), *probes])
            if not (file := unpack(workspace.load(name), origin)):
                meter = meter or workspace.runner.meter(_LABEL, size, size * done // count)
                state = (probing.leave if number is None else probing.cross)(layer, state)
                data = pack(origin, self._slots[number], layer.importance, state)
                workspace.store(name, data)
                file = unpack(data, origin)
                assert file
                del data
            self._add(name, file)
            state = file.state
            del file
            try:
                workspace.check()
            except ChangedSourceError:
                workspace.clear()  # The file may be swapped back.
                raise
            if meter:
                meter.advance(size * (done + 1) // count - size * done // count)

    def _add(self, name: str, file: LayerFile) -> None:
        for entry, table in file.tables.items():
            size = 2 * table.columns
            rows = file.body[table.offset :][: table.matrices * size].reshape(-1, size)
            first = Span(name, file.start + table.offset, size)
            self._rows[entry] = first, [checksum(row) for row in rows]
            values = widen(rows.ravel(), "BF16").reshape(len(rows), -1)
            if (odd := np.flatnonzero(~are_plausible(values))).size:
                self._implausible[entry] = set(odd.tolist())


def _read_row(workspace: Workspace, span: Span, expected: str) -> Floats:
    if checksum(data := workspace.read(span)) != expected:
        raise InputError(
            f"{workspace.locate(span.file)} has changed since it was written. "
            "Run the same command again, which computes it anew."
        )
    return widen(data, "BF16")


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
    # It has no more threads than the job has tasks, and those wait meanwhile.
    beyond_tasks = _MOST_THREADS * max(0, each_thread - LEAST_FOR_TASK)
    return 4 * activations + rows + beyond_tasks + 16 * MiB
