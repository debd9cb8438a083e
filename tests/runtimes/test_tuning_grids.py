"""What tuning sees is what the stored bytes decode to, and no step is kept that lost more."""

import numpy as np
import pytest
from oracles import torch

from streamq.codecs import CODECS
from streamq.codecs.chosen_codes import bit_stream, pack, read_scales
from streamq.containers.dtypes import byte_size, narrow, widen
from streamq.methods.tune.descent import _draws, descend
from streamq.methods.tune.grids import grid_for

SHAPE = (13, 128)  # Zero points leave a word part filled.


def started(name, dtype="BF16"):
    values = np.random.default_rng(0).standard_t(4, SHAPE).astype(np.float32) / 20
    values[0], values[1], values[2] = 0, 0.3, np.abs(values[2]) + 1
    codec, data = CODECS[name].for_matrix(SHAPE[1], None), narrow(values.ravel(), dtype)
    parts = [np.zeros(byte_size(p.dtype, p.shape), np.uint8) for p in codec.parts(dtype, SHAPE)]
    codec.encode(data, dtype, parts)
    source = torch.tensor(widen(data, dtype))
    return codec, parts, source, grid_for(codec, dtype, source, read_scales(codec, parts, dtype))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("affine-4-g64", "BF16"),
        ("affine-4-g64", "F16"),
        ("affine-3-g64", "BF16"),
        ("ct-int4-g64", "BF16"),
        ("ct-int4-g64-asym", "BF16"),
        ("mxfp4", "BF16"),
        ("ar-mxfp8-a8", "BF16"),
    ],
)
def test_tuned_values_are_the_stored_ones(name, dtype):
    codec, parts, source, grid = started(name, dtype)
    before = torch.tensor(codec.decode(parts, dtype))
    first = grid.round()
    assert (first.ravel() - source).norm() < 1.001 * (before - source).norm()
    gradient = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    grid.descend(gradient.clone(), 0.3)
    moved = grid.round()
    assert (moved * gradient).sum() < (first * gradient).sum()
    grid.keep()
    pack(codec, *grid.kept(), dtype, parts)
    np.testing.assert_array_equal(codec.decode(parts, dtype), moved.ravel().numpy())


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_are_one_little_endian_stream(bits):
    codes = np.random.default_rng(bits).integers(2**bits, size=96, dtype=np.uint8)
    number = sum(int(code) << place * bits for place, code in enumerate(codes))
    assert bit_stream(codes, bits).tobytes() == number.to_bytes(12 * bits, "little")


@pytest.mark.parametrize("slope", [-1.0, torch.nan])
def test_misleading_gradients_leave_the_start(slope):
    _, _, source, grid = started("affine-4-g64")
    first = grid.round()
    grid.keep()
    codes = grid.kept()[0]

    def loss(batch, values):
        error = values[0] - source.view_as(first)
        if error.requires_grad:
            error.register_hook(lambda gradient: gradient * slope)
        return error.square().sum() * 100**batch

    descend([grid], loss, batches=3, iters=20)
    np.testing.assert_array_equal(grid.kept()[0], codes)


@pytest.mark.parametrize(("batches", "steps", "size"), [(16, 51, 1), (128, 51, 8), (2, 2, 2)])
def test_more_text_means_larger_steps(batches, steps, size):
    draws = list(_draws(batches, steps))
    assert [len(draw) for draw in draws] == [size] * steps
    assert {batch for draw in draws for batch in draw} == set(range(batches))
