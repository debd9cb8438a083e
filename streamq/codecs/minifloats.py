"""The value of every code of the small float formats. ml_dtypes has them, but loads slowly."""

import numpy as np

from streamq.containers.dtypes import Floats


def _signed(exponent_bits: int, fraction_bits: int) -> Floats:
    steps = 2**fraction_bits
    exponent, fraction = np.divmod(np.arange(steps << exponent_bits), steps)
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1 = _signed(2, 1)
E4M3 = _signed(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
