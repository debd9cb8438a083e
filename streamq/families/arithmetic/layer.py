"""A layer: what it computes, its weights, and those as operations on the probes."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamq.codecs.codec import without_non_finite
from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.families.arithmetic.numerics import (
    finite,
    mean_squares,
    normalized,
    powers,
    times_stored,
)
from streamq.models.roles import Role
from streamq.models.weights import Weight, read_stored, read_values

PROBES = 64
WINDOW = 2**21  # The values that a thread reads at once.
TASK_VALUES = 2**22  # The driver multiplies by fewer sooner than a worker could start.
_BYTES = 256  # A vocabulary starts with about this many tokens in no order.

Item = TypeVar("Item")
Result = TypeVar("Result")
State = dict[str, Floats]  # All that one layer hands to the next. Its files keep the keys.
Part = Callable[["ProbedLayer", Floats], Floats]
# From gates and ups to two factors of the result. In an MLP with no gate, the gates are the ups.
Activation = Callable[[Floats, Floats], tuple[Floats, Floats]]


class Routes(NamedTuple):
    """Each is [probes, experts]."""

    chosen: NDArray[np.bool]
    weights: Floats
    scores: Floats  # Of the experts that were not chosen, too.
    nearest: NDArray[np.intp]  # For each expert its probes, then those that it narrowly missed.


class LayerSpec(NamedTuple):
    """What a layer computes: its parts, then their numbers. Layer 0's also serves outside them."""

    cross: Callable[["ProbedLayer", State], State]  # The whole layer, of the parts below.
    mixer: Part  # Attention, or a recurrent layer in its place.
    feedforward: Part
    router: Callable[["ProbedLayer", Floats], Routes]
    scoring: Callable[[Floats], Floats]
    activation: Activation
    expert_activation: Activation
    vocabulary: int
    first_token: int | None
    epsilon: float
    heads: int
    head_size: int
    theta: float
    rotary: int  # How many of a head's channels the rope spans,
    turning: float = 1.0  # and the share of those that it turns.
    adjacent_pairs: bool = False
    normalizes_heads: bool = False  # Those of queries and keys, with no weights.
    norm_offset: float = 0.0  # What is added to the weights of every norm.
    attention_scale: float | None = None
    yarn_factor: float = 1.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    routed: int = 0
    normalizes_scores: bool = True
    weighs_inputs: bool = False  # A score scales what enters an expert, not what leaves it.
    routed_scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    after_embedding: Callable[["ProbedLayer", Floats], State] = lambda _, hidden: {"hidden": hidden}
    before_final_norm: Part = lambda _, hidden: hidden
    has_final_norm: bool = True  # Or else its weights serve `before_final_norm`.
    looked_up: tuple[str, ...] = ()  # Tables that no activation ever meets.


@dataclass
class Block:
    """A layer, or what lies outside the layers. Its keys are those of the family's file."""

    spec: LayerSpec
    weights: dict[str, list[Weight]] = field(default_factory=lambda: defaultdict(list))

    @property
    def measured(self) -> dict[str, Weight]:
        """The weights whose inputs the pass notes. The first expert stands for all."""
        tables = self.spec.looked_up
        return {k: own[0] for k, own in self.weights.items() if k.partition(" ")[0] not in tables}


@dataclass(frozen=True)
class Threads:
    """The driver's threads, for work on the probes, and the workers, for work on the weights."""

    pool: Executor | None = None
    count: int = 1
    submit: Callable[[Callable[[], Any]], Any] | None = None  # It gives a future.
    workers: int = 1

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        if self.pool is None or self.count == 1:
            return map(work, items)
        quietly = np.errstate(all="ignore")(work)  # Each thread has its own state.
        return _in_order(self.pool.submit, (partial(quietly, item) for item in items), self.count)

    def run(self, tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        """They may go to another host."""
        if self.submit is None:
            return (task() for task in tasks)
        return _in_order(self.submit, tasks, self.workers)


def _in_order(submit: Callable[[Item], Any], items: Iterable[Item], count: int) -> Iterator[Any]:
    """So that sums do not depend on timing. It runs only a few results ahead."""
    running: deque[Any] = deque()
    for item in items:
        running.append(submit(item))
        if len(running) > 2 * count:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@dataclass(frozen=True)
class ProbedLayer:
    """Weights are read in windows, and never kept."""

    source: Folder
    block: Block
    threads: Threads
    expert: int = 0
    importance: dict[str, Floats] = field(default_factory=dict)  # [matrices, columns], by key.

    def __contains__(self, key: str) -> bool:
        return key in self.block.weights

    @property
    def spec(self) -> LayerSpec:
        return self.block.spec

    def has(self, key: str, role: Role) -> bool:
        return key in self and self.weight(key).spec.role is role

    def weight(self, key: str) -> Weight:
        return self.block.weights[key][self.expert]

    def values(self, key: str, rows: range | None = None) -> Floats:
        weight = self.weight(key)
        return finite(read_values(self.source, weight, rows)) + weight.add

    def look_up(self, key: str) -> Floats:
        """Each probe's row of a table."""
        tokens = probe_tokens(self.spec.vocabulary, self.spec.first_token)
        rows = [token % self.weight(key).shape[0] for token in tokens]
        found = self.threads.map(lambda row: self.values(key, range(row, row + 1)), rows)
        return np.concatenate(list(found))

    def norm(self, key: str, inputs: Floats) -> Floats:
        """In a layer with no such norm, the inputs."""
        if key not in self:
            return inputs
        gains = self.values(key) + self.spec.norm_offset
        by_norm = inputs.reshape(-1, len(gains))  # One norm may span all the heads.
        scaled: Floats = normalized(by_norm, self.spec.epsilon) * gains
        return scaled.reshape(inputs.shape)

    def note(self, key: str, inputs: Floats) -> None:
        self.importance[key] = mean_squares(inputs).reshape(-1, inputs.shape[-1])

    def project(self, key: str, inputs: Floats) -> Floats:
        self.note(key, inputs)
        return self.linear(key, inputs)

    def linear(self, key: str, inputs: Floats) -> Floats:
        """With its bias. A stack of matrices takes [probes, matrices, columns]."""
        weight = self.weight(key)
        if len(weight.shape) == 3:
            outputs = np.empty((len(inputs), *weight.shape[:2]), np.float32)
            for index in range(weight.shape[0]):
                outputs[:, index] = self._product(_matrix_of(weight, index), inputs[:, index])
            return outputs
        outputs = self._product(weight, inputs)
        if self.has(f"{key}_bias", Role.BIAS):
            outputs += self.values(f"{key}_bias")
        return outputs

    def _product(self, weight: Weight, inputs: Floats) -> Floats:
        rows, columns = weight.shape
        row_step, column_step = weight.strides or (columns, 1)
        tasks = min(self.threads.workers, rows * columns // TASK_VALUES)
        if column_step > row_step or not (tasks and self.threads.submit):
            return _Product(self.source, weight, range(rows), inputs)()
        height, inputs = -(-rows // tasks), np.ascontiguousarray(inputs)
        shares = (range(top, min(top + height, rows)) for top in range(0, rows, height))
        products = (_Product(self.source, weight, own, inputs) for own in shares)
        return np.concatenate(list(self.threads.run(products)), axis=1)


@dataclass(frozen=True)
class _Product:
    source: Folder
    weight: Weight
    rows: range
    inputs: Floats

    @np.errstate(all="ignore")
    def __call__(self) -> Floats:
        weight, rows, inputs = self.weight, self.rows, self.inputs
        columns = weight.shape[1]
        row_step, column_step = weight.strides or (columns, 1)
        if column_step > row_step:  # Stored transposed, so a window is some of the columns.
            width = max(1, WINDOW // column_step)
            outputs = np.zeros((len(inputs), len(rows)), np.float32)
            for left in range(0, columns, width):
                own = inputs[:, left : left + width]
                start, shape = weight.start + left * column_step, (len(rows), own.shape[1])
                part = msgspec.structs.replace(weight, start=start, shape=shape)
                outputs += self._window(part, rows, own)
            return outputs
        if (height := max(1, WINDOW // row_step)) >= len(rows):
            return self._window(weight, rows, inputs)
        inputs = np.ascontiguousarray(inputs)
        outputs = np.empty((len(inputs), len(rows)), np.float32)
        for top in range(0, len(rows), height):
            outputs[:, top : top + height] = self._window(weight, rows[top : top + height], inputs)
        return outputs

    def _window(self, weight: Weight, rows: range, inputs: Floats) -> Floats:
        stored, dtype = read_stored(self.source, weight, rows), weight.stored.dtype
        if np.isfinite(outputs := times_stored(inputs, stored, dtype, len(rows))).all():
            return outputs
        # As --replace-non-finite reads the weights. Without it, encoding refuses them.
        return finite(times_stored(inputs, without_non_finite(stored, dtype)[0], dtype, len(rows)))


def _matrix_of(stack: Weight, index: int) -> Weight:
    _, rows, columns = stack.shape
    step, *strides = stack.strides or (rows * columns, columns, 1)
    start = stack.start + index * step
    return msgspec.structs.replace(stack, shape=(rows, columns), start=start, strides=(*strides,))


def probe_tokens(vocabulary: int, first: int | None) -> list[int]:
    """Tokenizers number their tokens roughly from common to rare, so spread them by Zipf's law.

    The first position draws attention and has massive activations, which the search must spare.
    Many models have learned that only for the token that opens every text.
    """
    places = powers(1 + vocabulary / _BYTES, 2 * PROBES)[1::2]
    draw = random.Random(0).random  # The one method whose sequence Python guarantees.
    tokens = sorted((int((place - 1) * _BYTES) for place in places), key=lambda _: draw())
    return tokens if first is None else [first, *tokens[1:]]
