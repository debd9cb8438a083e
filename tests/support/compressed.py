"""Whole matrices through the codecs of compressed-tensors."""

import numpy as np

from streamq.codecs.compressed import COMPRESSED_CODECS


def bound(name, values, dtype):
    codec = COMPRESSED_CODECS[name]
    scale = None
    if codec.has_global_scale:
        scale = codec.global_scale(float(np.abs(values.astype(np.float32)).max()), dtype)
    return codec.for_matrix(values.shape[-1], scale), scale
