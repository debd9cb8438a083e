"""Weights that are hard on a codec."""

import numpy as np

from streamq.codecs import CODECS
from streamq.containers.dtypes import byte_size, numpy_dtype

ENCODERS = {name: codec for name, codec in CODECS.items() if codec.encodes}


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


def rows_for(name, dtype, columns=384, seed=0):
    """The awkward rows that this codec has scales for."""
    rows = awkward_rows(dtype, columns, seed)
    peaks = np.abs(rows.astype(np.float32)).max(axis=1)
    ranges = {"nvfp4": (0.1, 2688), "ct-nvfp4": (0, 1000), "ct-fp8-tensor-a8": (0.01, 1000)}
    least, most = ranges.get(name.removesuffix("-a4"), (0, np.inf))
    most = 60000 if name.startswith("ggml") else most
    return rows[(peaks == 0) | (peaks > least) & (peaks < most)]


def noise(shape, dtype, size=0.02, seed=0):
    return (size * np.random.default_rng(seed).standard_normal(shape)).astype(numpy_dtype(dtype))


def codec_for(name, values, dtype):
    """Bound to this matrix, as a job would bind it."""
    codec, scale = CODECS[name], None
    if codec.has_global_scale:
        scale = codec.global_scale(float(np.abs(values.astype(np.float32)).max()), dtype)
    return codec.for_matrix(values.shape[-1], scale)


def encode(codec, values, dtype, importance=None):
    sizes = [byte_size(part.dtype, part.shape) for part in codec.parts(dtype, values.shape)]
    data, parts = values.ravel().view(np.uint8), [np.empty(size, np.uint8) for size in sizes]
    if importance is None:
        return parts, codec.encode(data, dtype, parts)
    return parts, codec.encode_weighted(data, dtype, parts, importance)
