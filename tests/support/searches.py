"""Whole matrices through `encode_weighted`."""

import numpy as np

from streamq.codecs import CODECS
from streamq.containers.dtypes import byte_size
from support.compressed import bound


def codec_for(name, values, dtype):
    return (
        CODECS[name] if name.startswith(("affine", "mx", "nv")) else bound(name, values, dtype)[0]
    )


def heavy_tailed(columns, seed=0):
    """As a real layer's importance: a few columns hold nearly all of it, and some have none."""
    random = np.random.default_rng(seed)
    importance = np.exp(2.5 * random.standard_normal(columns)) * (random.random(columns) > 0.05)
    return importance.astype(np.float32)


def encode_weighted(codec, values, dtype, importance):
    sizes = [byte_size(part.dtype, part.shape) for part in codec.parts(dtype, values.shape)]
    parts = [np.empty(size, np.uint8) for size in sizes]
    return parts, codec.encode_weighted(values.ravel().view(np.uint8), dtype, parts, importance)
