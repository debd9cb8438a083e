"""Takes matrices from the source, through the search and the descent, to their stored parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from streamq.codecs.chosen_codes import pack, read_scales
from streamq.codecs.codec import UnencodableError
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import Bytes, Floats, widen
from streamq.containers.folder import Folder
from streamq.engine.chosen_parts import ChosenMatrix, ChosenParts
from streamq.engine.runners.runner import Meter
from streamq.errors import InputError
from streamq.forward.devices import multiplies_bf16
from streamq.forward.parameters import WeightTensors, as_tensor
from streamq.methods.tune.descent import descend
from streamq.methods.tune.grids import Grid, grid_for
from streamq.models.weights import Weight, read_stored, read_values
from streamq.planning.rounding import WeightKey, key_of


class InputSquares:
    """An observer that sums the square of each input channel, for the search."""

    def __init__(self) -> None:
        self._sums: dict[WeightKey, Tensor] = {}

    def __call__(self, weight: Weight, inputs: Tensor) -> None:
        sums = inputs.reshape(-1, inputs.shape[-1]).square().sum(0)
        self._sums[key_of(weight)] = sums + self._sums.get(key_of(weight), 0)

    def of(self, weight: Weight) -> Floats | None:
        sums = self._sums.get(key_of(weight))
        return sums.cpu().numpy() if sums is not None and sums.isfinite().all() else None


@dataclass(frozen=True)
class Matrices:
    source: Folder
    results: ChosenParts
    meter: Meter
    iters: int
    device: torch.device

    def original(self, weight: Weight, rows: range | None = None) -> Floats:
        return read_values(self.source, weight, rows)

    def as_tuned(self, matrices: Sequence[ChosenMatrix]) -> WeightTensors:
        """These decoded from their stored bytes, and all other weights from the source."""
        by_key = {key_of(matrix.weight): matrix for matrix in matrices}

        def tensor(weight: Weight) -> Tensor:
            if (matrix := by_key.get(key_of(weight))) is None:
                return as_tensor(self.original(weight))
            values = matrix.codec.decode(self.results.read(matrix), weight.stored.dtype)
            return as_tensor(values.reshape(weight.shape))

        return tensor

    def tune(
        self,
        matrices: Sequence[ChosenMatrix],
        squares: InputSquares,
        loss: Callable[[int, WeightTensors], Tensor],
        batches: int,
    ) -> None:
        """`loss` gets a batch's number, and any weight on the device."""
        keys = [key_of(matrix.weight) for matrix in matrices]
        fixed: dict[WeightKey, Tensor] = {}
        # Products in BF16 take half the time, but their rounding would drown that of wide codes.
        in_bf16 = multiplies_bf16(self.device) and all(
            _packed(matrix).bits <= 4 and matrix.weight.stored.dtype == "BF16"
            for matrix in matrices
        )

        def loss_of_values(batch: int, values: Sequence[Tensor]) -> Tensor:
            moving = dict(zip(keys, values, strict=True))

            def tensor(weight: Weight) -> Tensor:
                if (key := key_of(weight)) in moving:
                    return moving[key].view(weight.shape)
                if key not in fixed:
                    fixed[key] = as_tensor(self.original(weight)).to(self.device)
                return fixed[key]

            with torch.autocast(self.device.type, torch.bfloat16, enabled=in_bf16):
                return loss(batch, tensor)

        grids = [self._start(matrix, squares.of(matrix.weight)) for matrix in matrices]
        descend(grids, loss_of_values, batches, self.iters)
        for matrix, grid in zip(matrices, grids, strict=True):
            parts = _empty_parts(matrix)
            pack(_packed(matrix), *grid.kept(), matrix.weight.stored.dtype, parts)
            self.results.write(matrix, parts)
            self.meter.advance(matrix.weight.source_bytes)

    def _start(self, matrix: ChosenMatrix, importance: Floats | None) -> Grid:
        weight, codec, dtype = matrix.weight, _packed(matrix), matrix.weight.stored.dtype
        data, parts = read_stored(self.source, weight), _empty_parts(matrix)
        try:
            if importance is None:
                codec.encode(data, dtype, parts)
            else:
                codec.with_first_search().encode_weighted(data, dtype, parts, importance)
        except UnencodableError as fault:
            raise InputError(
                f"{self.source.locate(weight.stored.file)}: {weight.stored.name} holds "
                f"{fault.value:g}, which the scales of {codec.name} cannot reach. Give this tensor "
                "another codec with --rule, and add --restart."
            ) from None
        values = as_tensor(widen(data, dtype)).to(self.device)
        return grid_for(codec, dtype, values, read_scales(codec, parts, dtype))


def _packed(matrix: ChosenMatrix) -> Packed:
    assert isinstance(matrix.codec, Packed)
    return matrix.codec


def _empty_parts(matrix: ChosenMatrix) -> list[Bytes]:
    return matrix.codec.empty_parts(matrix.weight.stored.dtype, matrix.weight.shape)
