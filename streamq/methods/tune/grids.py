"""A matrix on its codec's grid, with what tuning moves: rounding offsets and the grid's ends.

Gradients pass straight through the rounding. They are written out here, since autograd would keep
several copies of each matrix.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from streamq.codecs.affine import Affine
from streamq.codecs.chosen_codes import Scales, is_mx
from streamq.codecs.microscaled import E2M1, E4M3
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import Bytes

_TORCH_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CLIPPING_RATE = 0.35  # Of the offsets' own, measured on held-out text.


class Grid(ABC):
    """Tensors have a row for each group."""

    _places: Tensor  # Where each weight lies among the codes, plus its rounding offset.
    _top: int
    _codes: Tensor
    _scales: Tensor
    _shifts: Tensor

    @abstractmethod
    def round(self) -> Tensor:
        """Choose codes, and return exactly what a runtime would decode from them."""

    @abstractmethod
    def descend(self, gradient: Tensor, distance: float) -> None:
        """`gradient` is that of the last `round`, and is overwritten. `distance` is in codes."""

    def keep(self) -> None:
        self._kept = self._codes, self._scales, self._shifts

    def kept(self) -> tuple[Bytes, Scales]:
        codes, scales, shifts = (each.cpu().numpy().ravel() for each in self._kept)
        return codes, Scales(scales, shifts)

    def _nearest_codes(self) -> Tensor:
        codes = self._places.round().clamp_(0, self._top)
        self._codes = codes.to(torch.uint8)
        return codes


class _Even(Grid):
    """Affine and integer codecs. A group's range stretches, and if it has a bias, also slides.

    The weights keep their places as it does: rounding them afresh would void their offsets.
    """

    def __init__(self, codec: Packed, dtype: str, source: Tensor, start: Scales) -> None:
        self._top, self._type = 2**codec.bits - 1, _TORCH_TYPES[dtype]
        self._has_bias = isinstance(codec, Affine)
        self._start, self._start_shifts = (source.new_tensor(each)[:, None] for each in start)
        self._shifts = self._start_shifts
        from_zero = source - self._shifts if self._has_bias else source
        places = (from_zero / self._start).nan_to_num_(0.0, 0.0, 0.0)
        self._places = places if self._has_bias else places.add_(self._shifts)
        # Both count codes of the first grid, at its ends.
        self._stretch, self._slide = (torch.zeros_like(self._start) for _ in range(2))

    def round(self) -> Tensor:
        stretch, codes = self._stretch, self._nearest_codes()
        self._scales = self._stored(self._start * (1 + 2 * stretch / self._top))
        if not self._has_bias:
            return codes.sub_(self._shifts).mul_(self._scales)
        moved = self._slide * self._start - (self._scales - self._start) * (self._top / 2)
        self._shifts = self._stored(self._start_shifts + moved)
        return codes.mul_(self._scales).add_(self._shifts)

    def descend(self, gradient: Tensor, distance: float) -> None:
        gradient.mul_(self._start.sign())  # A scale may be negative.
        self._places.sub_(gradient.sign(), alpha=distance)
        of_slide, pivot = gradient.sum(1, keepdim=True), self._shifts
        if self._has_bias:
            self._slide.sub_(of_slide.sign(), alpha=distance * _CLIPPING_RATE)
            pivot = torch.full_like(pivot, self._top / 2)
        of_stretch = gradient.mul_(self._codes).sum(1, keepdim=True) - pivot * of_slide
        self._stretch.sub_(of_stretch.sign(), alpha=distance * _CLIPPING_RATE)

    def _stored(self, values: Tensor) -> Tensor:
        largest = torch.finfo(self._type).max
        return values.clamp(-largest, largest).to(self._type).float()


class _Floats(Grid):
    """MX codecs. Their scales stay as the search chose them: the next power of two is too far."""

    def __init__(self, codec: Packed, source: Tensor, start: Scales) -> None:
        table = E2M1 if codec.bits == 4 else E4M3
        order = np.argsort(table, kind="stable")
        self._code_at = order[np.isfinite(table[order]) & (order != table.size // 2)]  # No -0.
        self._levels, self._top = source.new_tensor(table[self._code_at]), self._code_at.size - 1
        self._scales, self._shifts = source.new_tensor(start.scales)[:, None], source.new_empty(0)
        scaled = source / self._scales
        below = torch.bucketize(scaled, self._levels[1:-1], out_int32=True)
        gaps = self._levels.diff()[below]
        self._places = scaled.sub_(self._levels[below]).div_(gaps).add_(below)

    def round(self) -> Tensor:
        places = self._nearest_codes().int()
        return self._levels.index_select(0, places.view(-1)).view_as(places).mul_(self._scales)

    def descend(self, gradient: Tensor, distance: float) -> None:
        self._places.sub_(gradient.sign(), alpha=distance)

    def kept(self) -> tuple[Bytes, Scales]:
        places, scales = super().kept()
        return self._code_at.astype(np.uint8)[places], scales


def grid_for(codec: Packed, dtype: str, source: Tensor, start: Scales) -> Grid:
    groups = source.reshape(-1, codec.block)
    return _Floats(codec, groups, start) if is_mx(codec) else _Even(codec, dtype, groups, start)
