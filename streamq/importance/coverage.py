"""How many of a text's tokens went to each expert."""

import statistics
from collections.abc import Mapping

from streamq.results import ExpertCoverage


def coverage_of(by_layer: Mapping[int, list[int]]) -> ExpertCoverage | None:
    if not (counts := [count for own in by_layer.values() for count in own]):
        return None
    idle = {
        layer: [n for n, count in enumerate(own) if not count] for layer, own in by_layer.items()
    }
    return ExpertCoverage(
        experts=len(counts),
        reached=sum(map(bool, counts)),
        fewest_tokens=min(counts),
        median_tokens=int(statistics.median(counts)),
        unreached={layer: experts for layer, experts in idle.items() if experts},
        tokens=dict(by_layer),
    )
