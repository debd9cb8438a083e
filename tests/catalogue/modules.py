"""The words in which `decoders.py` and `towers.py` list a checkpoint's weights."""

import math
from typing import NamedTuple


class Weight(NamedTuple):
    shape: tuple[int, ...]
    spread: float
    centre: float = 0
    dtype: str = "BF16"
    linear: str | None = None  # The module's name, if its maker would quantize it.
    transposed: bool = False  # Unquantized, it is stored with its last two axes swapped.


class Module:
    """A prefix of names. All the modules of a model add to one dictionary of weights."""

    def __init__(self, weights, prefix=""):
        self.weights, self.prefix = weights, prefix

    def __getitem__(self, name):
        return Module(self.weights, f"{self.prefix}{name}.")

    def tensor(self, name, *shape, spread=0.1, **rest):
        self.weights[self.prefix + name] = Weight(shape, spread, **rest)

    def matrix(self, name, rows, *columns, bias=False, gain=1, **rest):
        """It keeps the size of its input, so that every layer and position matters."""
        spread = gain * math.prod(columns) ** -0.5
        self.tensor(f"{name}.weight", rows, *columns, spread=spread, **rest)
        if bias:
            self.tensor(f"{name}.bias", rows)

    def linear(self, name, rows, columns, **rest):
        self.matrix(name, rows, columns, **rest, linear=self.prefix + name)

    def stack(self, name, experts, rows, columns, transposed=False, **rest):
        shape = experts, rows, columns
        self.tensor(name, *shape, spread=columns**-0.5, transposed=transposed, **rest)

    def norms(self, names, size, centre=1, bias=False, dtype="BF16"):
        for name in names.split():
            spread = 0.2 * (centre or 1)
            self.tensor(f"{name}.weight", size, spread=spread, centre=centre, dtype=dtype)
            if bias:
                self.tensor(f"{name}.bias", size)

    def mlp(self, hidden, width, names="gate_proj up_proj down_proj"):
        *ups, down = names.split()
        for name in ups:
            self.linear(name, width, hidden)
        self.linear(down, hidden, width)

    def experts(self, count, *mlp):
        for expert in range(count):
            self["experts"][expert].mlp(*mlp)

    def fused_experts(self, count, hidden, width, transposed=False):
        self.stack("experts.gate_up_proj", count, 2 * width, hidden, transposed)
        self.stack("experts.down_proj", count, hidden, width, transposed)
