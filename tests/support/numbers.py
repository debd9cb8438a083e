"""Weights that are hard on a codec."""

import numpy as np

from streamq.containers.dtypes import byte_size, numpy_dtype


def awkward_rows(dtype, columns=384, seed=0):
    random = np.random.default_rng(seed)
    noise = random.standard_normal((41, columns)).astype(np.float32)
    rows = noise * np.float32(10.0) ** random.integers(-9, 4, (41, 1)).astype(np.float32)
    rows[0] = 0
    rows[1] = -0.0
    rows[2] = 0.37
    rows[3] = -12.5
    rows[4] = np.abs(noise[4]) + 1
    rows[5] = -np.abs(noise[5]) - 1
    rows[6] = 0
    rows[6, 17] = 900
    rows[7] = np.resize([-1, 1], columns)
    rows[8] = np.arange(columns) % 31 / 2  # Ties.
    rows[9] = noise[9] * 2e-8
    rows[10] = 1000 + noise[10] * 1e-3
    rows[11] = np.resize([-30000, 30000, 1], columns)
    if dtype != "F16":
        rows[12] = noise[12] * 1e12
        rows[13] = noise[13] * 1e-39
    return rows.astype(numpy_dtype(dtype))


def encode(codec, values, dtype):
    sizes = [byte_size(part.dtype, part.shape) for part in codec.parts(dtype, values.shape)]
    parts = [np.empty(size, np.uint8) for size in sizes]
    return parts, codec.encode(values.ravel().view(np.uint8), dtype, parts)
