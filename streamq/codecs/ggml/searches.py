"""What each type's search tries. A change here changes bytes, so raise the codecs' version."""

from typing import NamedTuple

Trials = tuple[float, ...] | tuple[tuple[float, float], ...]


class Search(NamedTuple):
    starts: Trials  # Levels to put a group's peak on, or pairs of them for its two extremes.
    fits: int = 0
    emphasis: float = 0
    reach: float = 1
    steps: Trials = (0,)  # What to add to fitted sub-scales, or to them and their sub-offsets.


def _centered(peak: float, step: float, emphasis: float, reach: float = 1) -> Search:
    starts = tuple(peak + step * n for n in (0, 1, -1, 2, -2, 3, -3, 4))
    return Search(starts, 9, emphasis, reach, (-0.5, 0.5))


def _offset(top: float, emphasis: float, reach: float = 1) -> Search:
    starts = tuple((a, top + b) for a in (0, -0.5, 0.4) for b in (0, 0.5, -0.4))
    return Search(starts, 11, emphasis, reach, ((-0.5, 0), (0.5, 0), (0, 0.5), (0, -0.5)))


def _searches(emphasis: float) -> dict[str, Search]:
    return {
        "Q4_0": _centered(-8, 0.3, emphasis),
        "Q4_1": _offset(15, emphasis),
        "Q5_0": _centered(-16, 0.3, emphasis),
        "Q5_1": _offset(31, emphasis),
        "Q2_K": _offset(3, emphasis, 15),
        "Q3_K": _centered(-4, 0.25, emphasis, -32),
        "Q4_K": _offset(15, emphasis, 63),
        "Q5_K": _offset(31, emphasis, 63),
        "Q6_K": _centered(-32, 0.5, emphasis, -128),
        "IQ4_NL": Search((-127, 113, -120, 120, -135, 106), 7, emphasis),
        "IQ4_XS": Search((-127, 113, -120, 120, -135, 106), 7, emphasis, -32, (-0.5, 0.5)),
        "MXFP4": Search((0,)),
    }


WEIGHTED = _searches(0)
PLAIN = _searches(3) | {
    "Q4_0": Search((-8,)),
    "Q4_1": Search(((0, 15),)),
    "Q5_0": Search((-16,)),
    "Q5_1": Search(((0, 31),)),
    "Q8_0": Search((127,)),
}
