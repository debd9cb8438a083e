"""Seeded interruptions. `scripts/faults` runs 400; the tests run a few dozen.

It has a process of its own, since it forks.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

from generate_checkpoint import generate
from saboteur import KINDS, Fault, result_of, run_with
from support.files import contents
from support.interrupting import pieces_done
from support.tokenizer_files import write_byte_bpe

import streamq
from streamq.engine import tasks
from streamq.planning import pieces

PIECES_IN_TASK = 3
SLOW_PIECE = 0.06
MOST_WORKERS = 3
FORMS = (
    ("out", "mlx"),
    ("out.zarr", "mlx"),
    ("out", "safetensors"),
    ("out.zarr", "safetensors"),
    ("out", "gguf"),
)
EXIT_CODES = {"ctrl-c": 130, "sigterm": 130, "full disk": 1}


class Suite:
    def __init__(self, root):
        self.root = root
        self.source = generate(
            root / "model",
            layers=1,
            experts=12,
            shard_size=300_000,
            vocabulary=512,
            norm_topk_prob=True,
        )
        write_byte_bpe(self.source)
        self.references, self.operations = {}, {}
        for form in FORMS:
            for bits in (4, 8):
                output = root / f"{form[1]}-{bits}" / form[0]
                streamq.quantize(
                    self.source, named(output, form), to=form[1], bits=bits, shard_size="100KB"
                )
                self.references[form, bits] = output
            output = root / f"count-{form[1]}" / form[0]
            ending = run_with(Fault(), self.command(self.source, output, form, 2), output, root)
            self.operations[form] = ending.operations

    @staticmethod
    def command(source, output, form, workers):
        options = ["--to", form[1], "--shard-size", "100KB", "--workers", workers]
        return [
            "quantize",
            source,
            named(output, form),
            *options,
            "--memory",
            f"{400 + 100 * workers}MiB",
        ]

    def round(self, seed):
        """One job, struck once or twice and then finished. Yields each fault that hit."""
        draw = random.Random(seed)
        form, kind = FORMS[seed % len(FORMS)], KINDS[seed % len(KINDS)]
        place = self.root / "round"
        source, output = self.source, place / "first" / form[0]
        expected = contents(self.references[form, 4])
        allowed = [expected]
        if replacing := draw.random() < 0.2:
            shutil.copytree(self.references[form, 8], output)
            allowed.append(contents(output))

        for strike in range(draw.choice((1, 1, 2))):
            total = self.operations[form]
            ranges = [(1, total), (1, total), (1, 25), (total - 60, total + 5)]
            fault = Fault(kind, draw.randint(*draw.choice(ranges[: 4 if not strike else 3])), seed)
            command = self.command(source, output, form, draw.randint(1, MOST_WORKERS))
            command += ["--restart"] * (replacing and self.holds_old_job(output, allowed))
            ending = run_with(fault, command, output, self.root)
            assert "Traceback" not in ending.err, ending.err
            if ending.code:
                assert ending.code == EXIT_CODES.get(kind, -signal.SIGKILL), ending
                yield kind
            if kind == "torn journal":
                tear_journal(output, draw)
            check_nothing_wrong_loads(output, allowed)

        if draw.random() < 0.3 and output.exists():
            # A GGUF file is named after the source's folder, as that was when its job began.
            has_begun = any(output.glob("*.streamq-work/job.json"))
            moved = "moved model" if has_begun else f"elsewhere/{source.name}"
            source = shutil.copytree(source, place / moved)
            output = output.parent.rename(place / "moved") / form[0]
        journaled = pieces_done(named(output, form))
        command = self.command(source, output, form, draw.randint(1, MOST_WORKERS))
        command += ["--restart"] * (replacing and self.holds_old_job(output, allowed))
        ending = run_with(Fault(), command, output, self.root)
        result = result_of(ending)
        assert contents(output) == expected
        assert not list(output.glob("*.streamq-work"))
        # After a power cut too: so no receipt was ever journaled before its bytes were synced.
        assert result["already_finished"] or result["pieces_resumed"] == journaled
        assert len(ending.made) == result["pieces"] - result["pieces_resumed"]
        shutil.rmtree(place)

    @staticmethod
    def holds_old_job(output, allowed):
        has_record = any(output.glob("*.streamq-work/job.json"))
        return not has_record and published(output) == allowed[-1]

    def slow_round(self, seed):
        """A job of several seconds, on a disk that may lag behind. Returns the seconds redone."""
        draw = random.Random(seed)
        form, kind = FORMS[seed % 2], ("kill", "power cut", "sigterm")[seed % 3]
        output = self.root / "slow" / form[0]
        command = self.command(self.source, output, form, 1)
        # With one worker, a piece is a few operations, and most come before publishing.
        at = int(self.operations[form] * draw.uniform(0.3, 0.45) * (1.5 if form[0] == "out" else 1))
        lag = draw.choice((0.0, 0.5 if form[0] == "out" else 0.03))
        first = run_with(Fault(kind, at, seed, SLOW_PIECE, lag), command, output, self.root)
        assert first.code != 0
        assert len(first.made) * SLOW_PIECE > 2.5, "too short a run to show anything"
        second = run_with(Fault(), command, output, self.root)
        result_of(second)
        assert contents(output) == contents(self.references[form, 4])
        redone = len(set(first.made) & set(second.made))
        assert redone <= (0 if kind == "sigterm" else PIECES_IN_TASK + 2 / SLOW_PIECE)
        shutil.rmtree(output)
        return redone * SLOW_PIECE


def named(folder, form):
    """A GGUF output is named as a file, which here has a folder to itself."""
    return folder / "m.gguf" if form[1] == "gguf" else folder


def published(output):
    return {k: v for k, v in contents(output).items() if ".streamq-work/" not in k}


def check_nothing_wrong_loads(output, allowed):
    found = published(output)
    if any(name in ("config.json", "zarr.json") or name.startswith("m-00001-") for name in found):
        assert found in allowed, "a loader would open an output that is not whole"
    for name in found:
        if name.endswith((".safetensors", ".gguf")):
            assert any(found[name] == whole.get(name) for whole in allowed), name
        if name.endswith("/zarr.json"):
            array = name.removesuffix("zarr.json")
            assert any(
                all(found.get(key) == whole[key] for key in whole if key.startswith(array))
                for whole in allowed
            ), f"{array} would open, with chunks missing"


def tear_journal(output, draw):
    for segment in output.glob("*.streamq-work/job-*/journal-*"):
        text = segment.read_bytes()
        kept = text[: max(0, len(text) - draw.randint(1, 300))]
        segment.write_bytes(kept + draw.choice((b"", bytes(512), draw.randbytes(40))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", type=int, default=400)
    parser.add_argument("--slow-rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    pieces.PIECE_ELEMENTS, tasks.MOST_PIECES_IN_TASK = 2600, PIECES_IN_TASK
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_CACHE_HOME"] = f"{root}/cache"
        suite, hits, seed = Suite(Path(root)), Counter(), arguments.seed
        try:
            while hits.total() < arguments.interruptions or len(hits) < len(KINDS):
                hits.update(suite.round(seed := seed + 1))
            redone = [suite.slow_round(seed := seed + 1) for _ in range(arguments.slow_rounds)]
        except AssertionError as failure:
            failure.add_note(f"Repeat this round with --seed {seed - 1}.")
            raise
    print(f"{hits.total() + len(redone)} interruptions survived: {dict(hits)}")
    print(f"Most work redone, in {len(redone)} slowed jobs: {max(redone, default=0):.2f} s")


if __name__ == "__main__":
    main()
