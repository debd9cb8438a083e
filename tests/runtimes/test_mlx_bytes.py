"""The affine codec against MLX itself."""

import numpy as np
import pytest
from support.numbers import awkward_rows, encode

from streamq.codecs.affine import GROUP_SIZES, WIDTHS, Affine

mx = pytest.importorskip("mlx.core")
MLX_TYPES = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


@pytest.mark.parametrize("dtype", MLX_TYPES)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_rtn_gives_the_bytes_of_mx_quantize(bits, group_size, dtype):
    codec = Affine(bits, group_size)
    values = np.concatenate([awkward_rows(dtype, seed=seed) for seed in range(25)])
    parts, _ = encode(codec, values, dtype)
    source = mx.array(values.view(np.uint8)).view(MLX_TYPES[dtype])
    with mx.stream(mx.cpu):
        theirs = mx.quantize(source, group_size, bits)
        for ours, expected in zip(parts, theirs, strict=True):
            np.testing.assert_array_equal(ours, np.array(expected.view(mx.uint8)).ravel())
        if group_size == 64:
            codes, *grid = theirs
            grid = [part.astype(mx.float32) for part in grid]
            decoded = np.array(mx.dequantize(codes, *grid, group_size, bits)).reshape(-1, 64)
            miss = np.abs(codec.decode(parts, dtype).reshape(-1, 64) - decoded)
            assert (miss <= 3e-7 * np.abs(decoded).max(axis=1, keepdims=True)).all()
