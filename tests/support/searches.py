"""Importance for `encode_weighted`."""

import numpy as np


def heavy_tailed(columns, seed=0):
    """As a real layer's importance: a few columns hold nearly all of it, and some have none."""
    random = np.random.default_rng(seed)
    importance = np.exp(2.5 * random.standard_normal(columns)) * (random.random(columns) > 0.05)
    return importance.astype(np.float32)
