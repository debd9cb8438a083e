"""Which tokens serve as probes."""

import random

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.blocks import PROBES
from streamq.families.arithmetic.layer import Layer
from streamq.families.arithmetic.numerics import powers

_BYTES = 256  # A vocabulary starts with about this many tokens in no order.


def probe_tokens(vocabulary: int, first: int | None) -> list[int]:
    """Tokenizers number their tokens roughly from common to rare, so spread them by Zipf's law.

    The first position draws attention and has massive activations, which the search must spare.
    Many models have learned that only for the token that opens every text.
    """
    places = powers(1 + vocabulary / _BYTES, 2 * PROBES)[1::2]
    draw = random.Random(0).random  # The one method whose sequence Python guarantees.
    tokens = sorted((int((place - 1) * _BYTES) for place in places), key=lambda _: draw())
    return tokens if first is None else [first, *tokens[1:]]


def look_up(layer: Layer, key: str) -> Floats:
    """Each probe's row of a table."""
    rows, settings = layer.weight(key).shape[0], layer.settings
    tokens = [token % rows for token in probe_tokens(settings.vocabulary, settings.first_token)]
    found = layer.threads.map(lambda token: layer.values(key, range(token, token + 1)), tokens)
    return np.concatenate(list(found))
