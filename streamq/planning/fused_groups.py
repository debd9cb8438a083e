"""Gives one codec to the tensors that a runtime joins into one, or refuses the recipe."""

from collections import defaultdict
from collections.abc import Sequence

from streamq.codecs.copy import COPY
from streamq.errors import InputError
from streamq.planning.decisions import obstacle_to_quantizing
from streamq.recipes.recipe import Choice
from streamq.targets.target import Decision, Target


def settle_groups(
    decisions: Sequence[Decision], choices: Sequence[Choice], target: Target
) -> list[Decision]:
    groups: dict[str, list[int]] = defaultdict(list)
    for index, decision in enumerate(decisions):
        name = target.codec_group(decision.tensor)
        if name and not obstacle_to_quantizing(decision.tensor):
            groups[name].append(index)
    settled = list(decisions)
    for name, members in groups.items():
        asked = {target.own_codec(choices[i].codec, decisions[i].tensor): i for i in members}
        if len(asked) > 1:
            first, second, *_ = (
                f"{decisions[i].tensor.name} gets {codec.name} ({choices[i].reason})"
                for codec, i in asked.items()
            )
            raise InputError(
                f"The runtime joins {name} into one tensor, so they need one codec, but {first} "
                f"and {second}. Give them all the same with --rule."
            )
        if len({decisions[i].codec for i in members}) > 1:
            # Some fell back. The furthest fallback fits them all.
            order = [*target.fallbacks(next(iter(asked))), COPY]
            fallen = (decisions[i] for i in members if decisions[i].is_fallback)
            last = max(fallen, key=lambda decision: order.index(decision.codec))
            reason = f"it is joined with a tensor whose {last.reason}"
            for index in members:
                if decisions[index].codec != last.codec:
                    settled[index] = Decision(decisions[index].tensor, last.codec, reason, True)
    return settled
