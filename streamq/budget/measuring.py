"""Finds each stack's error under each of its codecs, by the job's own method and importance."""

import math
from collections.abc import Iterator, Sequence

from streamq.budget.kept_errors import KeptErrors, Table
from streamq.budget.samples import Errors, MeasureStack, draw
from streamq.budget.units import Stack, Unit
from streamq.codecs.codec import Codec
from streamq.engine.changed_source import refuse_changed_source
from streamq.engine.estimate import Estimate
from streamq.engine.importance import estimate, readable
from streamq.engine.makers import ImportanceRow
from streamq.engine.runners.runner import Runner
from streamq.models.weights import Model, TargetTensor
from streamq.planning.methods import choose_guidance
from streamq.planning.order import Order
from streamq.targets.target import Decision


class Measurements:
    estimate: Estimate | None = None  # Where measuring needed one.

    def __init__(self, order: Order, model: Model, units: Sequence[Unit]) -> None:
        self._model, self._units = model, units
        self._replaces = order.settings.replace_non_finite
        usual = [
            Decision(tensor, codec, "")
            for unit in units
            for codec in [_usual_codec(unit)]
            for stack in unit.stacks
            for tensor in stack.tensors
        ]
        method, self.importance = choose_guidance(order, model, usual)
        self._kept = KeptErrors(model.checkpoint, order.settings, method.name)
        self._table: Table = self._kept.read()

    def error(self, stack: Stack, codec: Codec) -> float | None:
        return self._table[_name(stack)][_versioned(codec)] if _loses(stack, codec) else 0.0

    def complete(self, runner: Runner) -> None:
        """Measures what the cache lacks. What is done is kept, also after an interruption."""
        if not (missing := list(self._missing())):
            return
        checkpoint = self._model.checkpoint
        source = checkpoint.source.folder

        def check() -> None:
            refuse_changed_source(source, checkpoint.weight_files, "Run the same command again.")

        if model := self.importance.estimated_from:
            self.estimate = estimate(model, runner, after_layer=check)

        def importance(tensor: TargetTensor, matrix: int) -> ImportanceRow | None:
            if not (rows := self.importance.rows.get(tensor.name)):
                return None
            return readable(rows[matrix], self.estimate)

        stage = runner.meter("measuring errors", sum(_source_bytes(stack) for stack, _ in missing))

        def collect(measured: tuple[Stack, Errors]) -> None:
            stack, errors = measured
            found = {_versioned(codec): error for codec, error in errors.items()}
            self._table[_name(stack)] = self._table.get(_name(stack), {}) | found
            stage.advance(_source_bytes(stack))

        tasks = (
            MeasureStack(source, s, draw(s, importance), codecs, self._replaces)
            for s, codecs in missing
        )
        try:
            runner.run(tasks, collect)
        finally:
            self._kept.write(self._table)

    def _missing(self) -> Iterator[tuple[Stack, list[Codec]]]:
        for unit in self._units:
            for stack in unit.stacks:
                known = self._table.get(_name(stack), {})
                if codecs := [
                    c for c in unit.sizes if _loses(stack, c) and _versioned(c) not in known
                ]:
                    yield stack, codecs


def _usual_codec(unit: Unit) -> Codec:
    """The method is settled before the codecs are, as it would be for about 4.5 bits."""
    weights = sum(len(stack.tensors) * math.prod(stack.first.shape) for stack in unit.stacks)
    return min(
        unit.sizes,
        key=lambda codec: (
            not any(_loses(stack, codec) for stack in unit.stacks),
            abs(16 * unit.sizes[codec] - 9 * weights),
        ),
    )


def _loses(stack: Stack, codec: Codec) -> bool:
    return codec.quantizes and not Decision(stack.first, codec, "").is_repack


def _name(stack: Stack) -> str:
    return f"{stack.first.name} of {len(stack.tensors)}"


def _versioned(codec: Codec) -> str:
    return f"{codec.name} {codec.version}.{codec.search_version}"


def _source_bytes(stack: Stack) -> int:
    weights = len(stack.tensors) * math.prod(stack.first.shape)
    return int(weights * stack.first.weights[0].source_bits / 8)
