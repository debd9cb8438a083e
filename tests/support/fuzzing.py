"""Seeded fuzzing: only streamq's own errors may come out, under caps on CPU time and memory.

STREAMQ_FUZZ_SCALE=100 runs a hundred times the cases, and STREAMQ_FUZZ_SEED other cases.
`pytest -s` shows the counts.
"""

import copy
import json
import os
import random
import re
import resource
import signal
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

from streamq import StreamqError

_NUMBERS = [0, 1, 2, 3, 7, 9, 255, 2**16, 2**24, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
_TEXTS = ["", ".", "..", "../escaped", "a/b", "\0", "\ud800", "é\n\x1b[2J", "²", "9" * 5000, "(["]
_ODD_NUMBERS = [-1, -(2**63), 0.5, 1e308, 10**40, float("nan"), float("inf")]
_OTHERS = [None, True, False, [], {}, [[]], [None], [0], [""], {"": None}, {"a": {}}]
_SPARE_CASES = 200
_DEEP = "<nested too deep for a recursive reader>"


class TooSlow(BaseException):
    """Not an Exception, so that the code under test cannot swallow it."""


@contextmanager
def capped(seconds=10, memory=2**29):
    """Raise TooSlow past `seconds` of CPU, and on Linux MemoryError past `memory` more bytes."""

    def stop(*_):
        raise TooSlow(f"over {seconds} s of CPU")

    handler = signal.signal(signal.SIGPROF, stop)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and limits[1] == resource.RLIM_INFINITY:
        held = psutil.Process().memory_info().data
        resource.setrlimit(resource.RLIMIT_DATA, (held + memory, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def fuzz(name, valid, mutate, attempt, cases, **caps):
    """Call `attempt(mutate(valid, rng))` for each case, and fail with every distinct fault.

    `attempt(valid)` runs first and uncapped: it must pass, and it pays for imports and compiling.
    A mutant must get through too, or what `attempt` checks afterwards was never tried on damage.
    Until one does, further cases are drawn.
    """
    attempt(valid)
    seed = os.environ.get("STREAMQ_FUZZ_SEED", "0")
    counts, faults = Counter(), {}
    cases = round(cases * float(os.environ.get("STREAMQ_FUZZ_SCALE", 1)))
    for case in range(cases + _SPARE_CASES):
        if case >= cases and (counts["accepted"] or faults):
            break
        mutant = mutate(valid, random.Random(f"{name} {seed} {case}"))
        try:
            with capped(**caps):
                attempt(mutant)
            counts["accepted" if mutant != valid else "unchanged"] += 1
        except StreamqError:
            counts["refused"] += 1
        except (Exception, TooSlow) as error:
            counts["faults"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if f"{os.sep}streamq{os.sep}" in frame.filename]
            place = (ours or frames)[-1]
            faults.setdefault(
                (type(error), place.filename, place.lineno),
                f"case {case}: {ascii(error)[:300]}\n{_change(valid, mutant)}\n"
                + "".join(traceback.format_list((ours or frames)[-3:])),
            )
    print(f"\nfuzzed {name}: {dict(counts)}")
    if faults:
        pytest.fail(f"{name}, seed {seed}:\n" + "\n".join(faults.values()), pytrace=False)
    if not counts["accepted"]:
        pytest.fail(f"{name}, seed {seed}: every mutant was refused", pytrace=False)


def take_turns(*calls):
    """Make each call even if one before it is refused, and then raise the first refusal."""
    refusals = []
    for call in calls:
        try:
            call()
        except StreamqError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def mutate_bytes(data, rng, within=None):
    """A few bytes or fields changed, cut or repeated, among the first `within`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(min(len(data), within or len(data)) or 1)
        length = rng.choice([1, 2, 4, 8, 8, 50])
        match rng.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = rng.choice([data[at : at + length], rng.randbytes(length)])
            case 3 | 4:
                field = rng.choice(_NUMBERS).to_bytes(8, "little")[:length]
                data[at : at + len(field)] = field
            case 5 | 6 if digit := re.compile(rb"\d").search(data, at):
                data[digit.start()] = rng.choice(b"0123456789")
            case _ if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def mutate_value(value, rng):
    """A copy of lists and dicts with a few members replaced, nudged, dropped or repeated."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        parent, key = _member(root, rng)
        match rng.randrange(8):
            case 0 if parent is not root:
                del parent[key]
            case 1 if isinstance(parent, dict):
                parent[_nudged(key, rng)] = parent.pop(key)
            case 1 if parent is not root:
                parent.insert(key, copy.deepcopy(parent[key]))
            case 2:
                other, other_key = _member(root, rng)
                parent[key] = copy.deepcopy(other[other_key])
            case 3 | 4:
                odd = rng.choice([_NUMBERS, _TEXTS, _ODD_NUMBERS, _OTHERS, _OTHERS, [_DEEP]])
                parent[key] = copy.deepcopy(rng.choice(odd))
            case _:
                parent[key] = _nudged(parent[key], rng)
    return root[0]


def mutate_json(data, rng):
    """JSON text as bytes: mostly with its structure changed, sometimes no longer JSON."""
    if rng.random() < 0.15:
        return mutate_bytes(data, rng)
    text = json.dumps(mutate_value(json.loads(data), rng))
    depth = rng.choice([200, 900, 100_000])
    return text.replace(json.dumps(_DEEP), "[" * depth + "]" * depth).encode()


def _member(root, rng):
    """A walk down from the top, so that a long list does not crowd out a lone key."""
    parent, key = root, 0
    while isinstance(child := parent[key], list | dict) and child:
        if rng.random() < (0.02 if parent is root else 0.15):
            break
        parent, key = child, rng.choice(list(child if type(child) is dict else range(len(child))))
    return parent, key


def _nudged(value, rng):
    """Another value of the same type, which a schema lets through."""
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, value - 1, value * 2, value // 2, -1, 0, *_NUMBERS[-6:]])
        case float():
            return rng.choice([-value, 0.0, value * 2, 1e-320, *_ODD_NUMBERS])
        case str():
            renumbered = re.sub(r"\d+", str(rng.choice(_NUMBERS)), value, count=1)
            odd = rng.choice(_TEXTS)
            return rng.choice([renumbered, renumbered, value[:-1], value + odd, odd, odd])
        case list():
            return rng.choice([value[::-1], value[1:], value * 2, []])
    return copy.deepcopy(rng.choice(_OTHERS))


def _change(valid, mutant):
    """Where the two first differ."""
    if isinstance(valid, bytes) and isinstance(mutant, bytes):
        valid, mutant = (re.sub(rb"(?<=[\[{,:])\s+|\n *", b"", data) for data in (valid, mutant))
    else:
        valid, mutant = ascii(valid), ascii(mutant)
    start = max(0, len(os.path.commonprefix([valid, mutant])) - 50)  # noqa: RUF071
    return f"  was {valid[start : start + 130]!r}\n  now {mutant[start : start + 130]!r}"
