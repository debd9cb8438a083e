"""Arrays through the codecs of GGUF's types."""

import numpy as np
import pytest

from streamq.codecs.codec import UnencodableError
from streamq.codecs.ggml import GGML_CODECS
from streamq.codecs.ggml.codebooks import CODEBOOKS

BLOCK_CODECS = [codec for codec in GGML_CODECS.values() if codec.block > 1]
CODEBOOK_CODECS = [GGML_CODECS[name] for name in CODEBOOKS]
SCALAR_CODECS = [codec for codec in BLOCK_CODECS if codec not in CODEBOOK_CODECS]


def heavy_tailed(columns, seed=0):
    """Importance as models have it: a few columns carry most."""
    return np.random.default_rng(seed).lognormal(0, 1.5, columns).astype(np.float32)


def encode_ggml(codec, values, dtype, importance=None):
    data = values.ravel().view(np.uint8)
    packed = np.empty(values.size // codec.block * codec.block_bytes, np.uint8)
    if importance is None:
        return packed, codec.encode(data, dtype, [packed])
    return packed, codec.encode_weighted(data, dtype, [packed], importance)


def round_trip(codec, values, dtype, importance=None):
    packed = encode_ggml(codec, values, dtype, importance)[0]
    return codec.decode([packed], dtype).reshape(values.shape)


def assert_kept_or_refused(codec, values, index, large, importance):
    values.flat[index] = large
    try:
        decoded = round_trip(codec, values, "F32", importance)
    except UnencodableError as error:
        assert (error.index, error.value) == (index, values.flat[index])
        assert abs(large) > 65504
    else:
        assert decoded.flat[index] == pytest.approx(large, rel=0.05)
