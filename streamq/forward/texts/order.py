"""An order of which every beginning is spread evenly. It needs no memory and no random numbers."""

import itertools
import math
from collections.abc import Iterator


def spread(count: int) -> Iterator[int]:
    """Each number below `count` once, from 0, in strides of the golden ratio."""
    near = max(1, count * 618_034 // 1_000_000)
    stride = next(each for each in itertools.count(near) if math.gcd(each, count or 1) == 1)
    return (step * stride % count for step in range(count))
