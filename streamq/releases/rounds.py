"""When each weight file is on disk, for a release that is larger than --disk.

A file lies there from its first piece until it has been uploaded. Files that do not fit beside
those before them wait for another pass over the source.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Extent(NamedTuple):
    """The places in the source of the first and the last piece that a file lacks."""

    first: int
    last: int
    size: int
    is_begun: bool = False  # Then it takes its room from the start.


class Round(NamedTuple, Generic[Key]):
    """Opens files, makes the open ones' pieces that lie before `stop`, and sends whole ones off."""

    opens: list[Key]
    stop: float
    closes: list[Key]


def passes(files: Mapping[Key, Extent], room: float) -> list[list[Round[Key]]]:
    """No file may be larger than the room."""
    members: list[dict[Key, Extent]] = [{}]
    for key, file in sorted(files.items(), key=lambda item: (not item[1].is_begun, item[1].first)):
        fitting = (
            each
            for each in members
            if file.is_begun
            or file.size + sum(f.size for f in each.values() if f.last >= file.first) <= room
        )
        if (chosen := next(fitting, None)) is None:
            members.append(chosen := {})
        chosen[key] = file
    return [_rounds(each, room) for each in members if each]


def _rounds(files: dict[Key, Extent], room: float) -> list[Round[Key]]:
    """Each is as long as the room allows, since the Hub counts commits."""
    rounds, held, opens = [], list[Key](), list[Key]()
    for key, file in files.items():
        if not file.is_begun and file.size + sum(files[each].size for each in held) > room:
            closes = [each for each in held if files[each].last < file.first]
            rounds.append(Round(opens, file.first, closes))
            held, opens = [each for each in held if each not in closes], []
        held.append(key)
        opens.append(key)
    return [*rounds, Round(opens, math.inf, held)]
