"""What each type's search tries. A change here changes bytes, so raise the codecs' version.

The numbers come from a coordinate descent on the error over matrices of Granite 3.1 1B, with and
without an imatrix from WikiText-2. Each start or polish costs one pass over the values.
"""

from typing import NamedTuple


class Search(NamedTuple):
    # Levels to put a group's peak on, or pairs of levels for its extremes. The first clips nothing.
    starts: tuple[float, ...] | tuple[tuple[float, float], ...]
    polishes: int = 0  # Further fits, each from the best so far.
    emphasis: float = 0  # A value's weight is 1 + emphasis * (value / its group's peak)^2.
    reaches: tuple[float, ...] = (1,)  # Starts for the fit of a block's unit to its groups' scales.

    @property
    def fits(self) -> int:
        """One start alone is plain rounding."""
        return len(self.starts) + self.polishes if len(self.starts) > 1 else 0


_TERNARY = (0, 2)  # Holds weights of -1, 0 and 1 exactly.
_TO_15 = (15, 14, 16, 13, 14.5, 12)
_TO_32 = (-32, -31, -32.5, -30, -31.4, -29)
_TO_63 = (63, 62, 63.5, 61)
_TO_128 = (-128, -127.1, -128.5)

# With no imatrix, large values are the likeliest to matter. Each emphasis is enough that peaks
# are clipped no more than ggml clips them.
PLAIN = {
    "Q4_0": Search((-8,)),
    "Q4_1": Search(((0, 15),)),
    "Q5_0": Search((-16,)),
    "Q5_1": Search(((0, 31),)),
    "Q8_0": Search((127,)),
    "Q2_K": Search(((0, 3), (0.1, 3.4), (0.1, 3.7), (-0.35, 2.7), _TERNARY), 1, 8, _TO_15),
    "Q3_K": Search((-4, 2.6, -3.7), 1, 12, _TO_32),
    "Q4_K": Search(((0, 15), (-0.5, 15), (0.1, 15.3), (-0.1, 14.1)), 1, 1.6, _TO_63),
    "Q5_K": Search(((0, 31), (-0.1, 30.2), (0.2, 31.3), (0, 29)), 0, 1, _TO_63),
    "Q6_K": Search((-32, 31, -29.9), 0, 2, _TO_128),
    "IQ4_NL": Search((-127, 116, -119, -123), 0, 2),
    "IQ4_XS": Search((-127, 114, -121, -135), 0, 5, _TO_32),
    "MXFP4": Search((0,)),  # It has a search of its own.
}

_FOUR_BIT_ENDS = ((0, 15), (-0.4, 15.8), (0.3, 15.3), (1, 15), (1.9, 15.1), (-0.5, 14.9))
_FIVE_BIT_ENDS = ((0, 31), (-0.3, 31.6), (0.3, 31.3), (1, 31.1), (1, 30.1), (-0.4, 30.8))
_IQ4_PEAKS = (-127, 115, -119, -139, 132, -107)

WEIGHTED = {
    "Q4_0": Search((-8, 11.8, -7.5, -8.8, 8.5, -7, 6.1, -6.3, 7.2, -9.8, -8.4), 1, 0.5),
    "Q4_1": Search(_FOUR_BIT_ENDS, 2, 0.5),
    "Q5_0": Search((-16, 19.6, -15.7, -16.7, 15.2, -14.8, 12.8, -14), 0, 0.5),
    "Q5_1": Search(_FIVE_BIT_ENDS, 1, 0.5),
    "Q2_K": Search(((0, 3), (-0.8, 3.2), (0.1, 3.6), (-0.4, 3.6), _TERNARY), 1, 0.5, _TO_15),
    "Q3_K": Search((-4, 2.8, -3.7, -6.8, 4.5, -4.7, 3.5, -3.3, 2, -5.4), 1, 0.5, _TO_32),
    "Q4_K": Search(_FOUR_BIT_ENDS, 1, 0.5, _TO_63),
    "Q5_K": Search(_FIVE_BIT_ENDS, 0, 0.5, _TO_63),
    "Q6_K": Search((-32, 28.9, -30.1, -33.3, 31), 0, 0.5, _TO_128),
    "IQ4_NL": Search(_IQ4_PEAKS, 0, 0.5),
    "IQ4_XS": Search(_IQ4_PEAKS, 0, 0.5, _TO_32),
    "MXFP4": Search((0,)),
}
