"""Finds each stack's error under each of its codecs, by the job's own method and importance."""

import functools
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from streamq.budget.samples import Errors, MeasureStack, draw
from streamq.budget.units import Stack, Unit
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.codec import Codec
from streamq.containers.checksums import checksum
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.known_sources import user_cache
from streamq.engine.stage import Stage, Workspace
from streamq.importance import layer_files
from streamq.planning.rounding import Rounding
from streamq.planning.settings import SHARED_IMPORTANCE, Settings
from streamq.version import __version__

VERSION = 1  # Raise it whenever the same weights would measure otherwise.

Table = dict[str, dict[str, float | None]]  # By stack, then by codec.
_SECONDS_BETWEEN_WRITES = 1.0


class _ErrorsFile(msgspec.Struct):
    version: int
    checksum: str
    errors: msgspec.Raw


class KeptErrors:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        files = sorted((name, e.size, e.stamp) for name, e in checkpoint.weight_files.items())
        key = (
            (VERSION, __version__, layer_files.VERSION),
            (checkpoint.source.locate(), files, checkpoint.config),
            (settings.to, settings.family, settings.method, settings.imatrix),
            *(name for name in settings.updates if name == SHARED_IMPORTANCE),
        )
        self._is_stamped = all(stamp for *_, stamp in files)
        self._path = user_cache() / "budgets" / f"{checksum(ascii(key).encode())}.json"

    def read(self) -> Table:
        with suppress(OSError, ValueError, *JSON_ERRORS):
            file = msgspec.json.decode(self._path.read_bytes(), type=_ErrorsFile)
            if (file.version, file.checksum) == (VERSION, checksum(bytes(file.errors))):
                return msgspec.json.decode(file.errors, type=Table)
        return {}

    def write(self, table: Table) -> None:
        if not self._is_stamped:  # Nothing would show that the source has changed.
            return
        errors = msgspec.json.encode(table)
        file = _ErrorsFile(VERSION, checksum(errors), msgspec.Raw(errors))
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(file))
            partial.replace(self._path)
        except OSError:
            with suppress(OSError):
                partial.unlink()


class Measurements(Stage):
    """It measures what the user's cache lacks, and keeps its results there for any output."""

    name = "samples"

    def __init__(
        self,
        checkpoint: Checkpoint,
        rounding: Rounding,
        units: Sequence[Unit],
        has_second_search: bool,
    ) -> None:
        self._units, self._rounding = units, rounding
        self._searched = functools.cache(
            lambda codec: codec if has_second_search else codec.with_first_search()
        )
        self._kept = KeptErrors(checkpoint, self._rounding.settings)
        self._table: Table = self._kept.read()

    def error(self, stack: Stack, codec: Codec) -> float | None:
        name = _versioned(self._searched(codec))
        return self._table[_name(stack)][name] if stack.loses(codec) else 0.0

    def stages(self) -> list[Stage]:
        """What has to run before `error` can answer."""
        needed = (self._rounding.importance.tables, self) if any(self._missing()) else ()
        return [stage for stage in needed if isinstance(stage, Stage)]

    def run(self, workspace: Workspace) -> None:
        missing, written = list(self._missing()), time.monotonic()
        total = sum(_source_bytes(stack) for stack, _ in missing)
        meter = workspace.runner.meter("measuring errors", total)

        def keep() -> None:
            nonlocal written
            written = time.monotonic()
            workspace.check()
            self._kept.write(self._table)

        def collect(measured: tuple[Stack, Errors]) -> None:
            stack, errors = measured
            found = {_versioned(codec): error for codec, error in errors.items()}
            self._table[_name(stack)] = self._table.get(_name(stack), {}) | found
            if time.monotonic() - written > _SECONDS_BETWEEN_WRITES:
                keep()
            meter.advance(_source_bytes(stack))

        importance = self._rounding.importance
        options = self._rounding.settings.replace_non_finite, importance.is_measured
        tasks = (
            MeasureStack(workspace.source, stack, draw(stack, importance), codecs, *options)
            for stack, codecs in missing
        )
        try:
            workspace.runner.run(tasks, collect)
        finally:
            keep()

    def _missing(self) -> Iterator[tuple[Stack, list[Codec]]]:
        for unit in self._units:
            for stack in unit.stacks:
                known = self._table.get(_name(stack), {})
                lossy = map(self._searched, filter(stack.loses, unit.sizes))
                if codecs := [codec for codec in lossy if _versioned(codec) not in known]:
                    yield stack, codecs


def _name(stack: Stack) -> str:
    return f"{stack.first.name} of {len(stack.tensors)}"


def _versioned(codec: Codec) -> str:
    return f"{codec.name} {codec.version}.{codec.search_version}"


def _source_bytes(stack: Stack) -> int:
    weights = len(stack.tensors) * math.prod(stack.first.shape)
    return int(weights * stack.first.weights[0].source_bits / 8)
