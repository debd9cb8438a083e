"""A layer's weights as operations on the probes. They are read in windows, and never kept."""

from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from streamq.codecs.codec import without_non_finite
from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.families.arithmetic.blocks import WINDOW, Block
from streamq.families.arithmetic.numerics import finite, mean_squares, normalized, times_stored
from streamq.families.arithmetic.settings import Settings
from streamq.families.arithmetic.threads import Threads
from streamq.models.roles import Role
from streamq.models.weights import Weight, read_stored, read_values

State = dict[str, Floats]  # All that one layer hands to the next.

_WORTH_SHARING = 2**18  # Values. A smaller matrix is done before another thread wakes.


@dataclass(frozen=True)
class Layer:
    source: Folder
    block: Block
    threads: Threads
    expert: int = 0
    importance: dict[str, Floats] = field(default_factory=dict)  # [matrices, columns], by key.

    def __contains__(self, key: str) -> bool:
        return key in self.block.weights

    @property
    def settings(self) -> Settings:
        return self.block.settings

    def has(self, key: str, role: Role) -> bool:
        return key in self and self.weight(key).spec.role is role

    def for_expert(self, expert: int) -> "Layer":
        """For use within one thread."""
        return replace(self, threads=Threads(), expert=expert)

    def weight(self, key: str) -> Weight:
        return self.block.weights[key][self.expert]

    def values(self, key: str, rows: range | None = None) -> Floats:
        weight = self.weight(key)
        return finite(read_values(self.source, weight, rows)) + weight.add

    def norm(self, key: str, inputs: Floats) -> Floats:
        """In a layer with no such norm, the inputs."""
        if key not in self:
            return inputs
        return normalized(inputs, self.settings.epsilon) * self.values(key)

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
        if column_step > row_step:  # Stored transposed, so a window is some of the columns.
            width = max(1, WINDOW // column_step)
            outputs = np.zeros((len(inputs), rows), np.float32)
            for left in range(0, columns, width):
                own = inputs[:, left : left + width]
                start, shape = weight.start + left * column_step, (rows, own.shape[1])
                part = msgspec.structs.replace(weight, start=start, shape=shape)
                outputs += self._window(part, range(rows), own)
            return outputs
        height = max(1, WINDOW // row_step)
        if rows * columns >= _WORTH_SHARING:
            height = min(height, -(-rows // self.threads.count))
        if height >= rows:
            return self._window(weight, range(rows), inputs)
        windows = [range(top, min(top + height, rows)) for top in range(0, rows, height)]
        inputs, outputs = np.ascontiguousarray(inputs), np.empty((len(inputs), rows), np.float32)
        parts = self.threads.map(lambda window: self._window(weight, window, inputs), windows)
        for window, done in zip(windows, parts, strict=True):
            outputs[:, window.start : window.stop] = done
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
