"""The catalogue's table in the manual."""

import re
from pathlib import Path

from catalogue.checking import TARGETS, State
from catalogue.stand_ins import published

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "families.md"
_HEAD = f"| Model | Type | {' | '.join(TARGETS)} |\n|{'---|' * (2 + len(TARGETS))}\n"
_TABLE = re.compile(re.escape(_HEAD) + r"((?:\|.*\n)*)")
_USABLE = (State.AGREES, State.LOADS, State.DIFFERS)


def cell(verdicts):
    """Of one model in one runtime. A second verdict is for --runtime, and shows if it is better."""
    first, last = verdicts[0], verdicts[-1]
    if first.state is State.RULED_OUT and last.state in _USABLE:
        return _outcome(last)
    is_better = last.state in _USABLE and (last.state != first.state or _gains(first, last))
    return "; ".join(map(_outcome, verdicts if is_better else [first]))


def _gains(first, last):
    return first.share is not None and last.share > first.share + 0.01


def _outcome(verdict):
    text = verdict.state + " in mlx-vlm" * (verdict.runtime == "mlx-vlm")
    if verdict.target == "compressed-tensors" and verdict.state in _USABLE and verdict.share:
        text += f", {verdict.share:.0%}"
    return text + "¹" * verdict.chosen


def cells(verdicts):
    """By model and column."""
    groups = {}
    for verdict in verdicts:
        groups.setdefault((verdict.model, verdict.column), []).append(verdict)
    return {place: cell(own) for place, own in groups.items()}


def read():
    lines = _TABLE.search(PAGE.read_text("utf-8"))[1].splitlines()
    return {
        (name, column): text
        for name, _, *texts in (line[2:-2].split(" | ") for line in lines)
        for column, text in zip(TARGETS, texts, strict=True)
    }


def write(verdicts):
    """Keeps the cells that these verdicts say nothing of."""
    known, lines = read() | cells(verdicts), []
    for name, config in sorted(published().items(), key=lambda each: each[0].lower()):
        texts = [known.get((name, column), "not checked") for column in TARGETS]
        lines.append(f"| {name} | {config['model_type']} | {' | '.join(texts)} |\n")
    PAGE.write_text(_TABLE.sub(_HEAD + "".join(lines), PAGE.read_text("utf-8")), "utf-8")
