"""What the codecs of compressed-tensors share, and what a config says about each."""

import copy
from typing import Self

import numpy as np

from streamq.codecs.packed import Packed
from streamq.containers.dtypes import Shape


class CompressedCodec(Packed):
    """A part's suffix, after `weight_`, is the name of its tensor in a checkpoint."""

    version = 1
    kind: str  # "int", "int8-channel", "fp8-tensor", "fp8-channel", "fp8-block", "mx", "nvfp4".
    rounding = "ct"  # Whose scales these are: compressed-tensors', or AutoRound's ("ar").
    symmetric = True
    activation_bits: int | None = None  # What the runtime does to inputs. It changes no byte.
    _columns = 0
    _global_scale: float | None = None

    def for_matrix(self, columns: int, global_scale: float | None) -> Self:
        bound = copy.copy(self)
        bound._columns, bound._global_scale = columns, global_scale
        return bound

    @property
    def _bound_scale(self) -> np.float32:
        if not self._global_scale:
            raise ValueError(f"{self.name} needs a global scale from for_matrix")
        return np.float32(self._global_scale)

    def _name(self, stem: str) -> str:
        suffix = f"-a{self.activation_bits}" if self.activation_bits else ""
        return f"{self.rounding}-{stem}{suffix}"

    def _shape_of(self, count: int) -> Shape:
        if not self.row_block:
            return (count,)
        if self._columns < 1 or self._columns % self.block or count % self._columns:
            raise ValueError(f"{self.name} needs whole rows, and their length from for_matrix")
        return count // self._columns, self._columns
