"""Seeded interruptions of updates, releases and uploads. It forks, so it has its own process."""

import argparse
import os
import random
import re
import shutil
import signal
import tempfile
import threading
from collections import Counter
from pathlib import Path

import psutil
from fault_suite import EXIT_CODES, published
from saboteur import Fault, result_of, run_with
from support.files import contents
from support.releases import change_weight, copy_of, fix_template, hub_contents, to_release
from support.writable_hub import USER, writable_hub

import streamq.api.releasing  # noqa: F401 (Once, and not in each fork.)
from streamq.engine import tasks
from streamq.planning import pieces

_OPENED_FIRST = re.compile(r"(.*/(?=config)|.*(?=-00001-)|m)(config\.json|(-00001-of-\d+)?\.gguf)")
KINDS = ("kill", "torn write", "ctrl-c", "full disk", "power cut")
RELEASE = ["--make", "Q8_0,Q4_0,mlx-4,NVFP4A16,mlx-5bpw", "--no-eval", "--shard-size", "150KB"]
UPLOAD = ["--make", "Q8_0,mlx-4", "--no-eval", "--shard-size", "150KB", "--upload", USER]
DISK = ["--disk", "1250KB"]
# The command, its output in a folder of its own, its options, and whether it updates.
SCENES = {
    "update of shards": ("quantize", "out", ["--shard-size", "60KB"], True),
    "update of a file": ("quantize", "m.gguf", ["--recipe", "Q4_0"], True),
    "update of splits": ("quantize", "m.gguf", ["--recipe", "Q8_0", "--shard-size", "150KB"], True),
    "release": ("release", "out", RELEASE, False),
    "update of a release": ("release", "out", RELEASE, True),
    "upload": ("release", "out", UPLOAD, False),
    "upload under --disk": ("release", "out", UPLOAD + DISK, False),
    "update under --disk": ("release", "out", UPLOAD + DISK, True),
}


class Scene:
    def __init__(self, root, name, hub):
        self.root, self.hub, self.place = root, hub, root / "place"
        self.command, self.output, self.options, self.updates = SCENES[name]
        self.old = to_release(root, layers=2, experts=4, hidden=128, width=64, shard_size=300_000)
        self.new = copy_of(self.old, root / "new")
        fix_template(self.new)
        for weight in ("model.layers.0.self_attn.o_proj.weight", "lm_head.weight"):
            change_weight(self.new, weight)
        self.begin()
        self.before = self.state()
        hub.requests.clear()
        self.operations = self.run(Fault()).operations
        self.requests, self.expected = len(hub.requests), self.state()
        assert self.before != self.expected

    def begin(self):
        shutil.rmtree(self.place, ignore_errors=True)
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"]), ignore_errors=True)
        self.hub.repos.clear()
        self.place.mkdir()
        if self.updates:
            result_of(self.run(Fault(), self.old))

    def run(self, fault, source=None):
        update = ["--update"] * (self.updates and not source)
        arguments = [self.command, source or self.new, self.place / self.output, *self.options]
        return run_with(fault, [*arguments, *update], self.place, self.root)

    def state(self):
        return published(self.place), hub_contents(self.hub)

    def round(self, seed):
        """Yields each fault that hit."""
        draw = random.Random(seed)
        self.begin()
        for _ in range(draw.choice((1, 2))):
            if self.requests and draw.random() < 0.5:
                kind, ending = "kill", self.killed_at_request(draw.randint(1, self.requests))
            else:
                first = draw.choice((1, max(1, self.operations - 60)))
                fault = Fault(
                    kind := draw.choice(KINDS), draw.randint(first, self.operations), seed
                )
                ending = self.run(fault)
            assert "Traceback" not in ending.err, ending.err
            if ending.code:
                assert ending.code == EXIT_CODES.get(kind, -signal.SIGKILL), ending
                yield kind
            self.check_nothing_wrong_loads()
        result_of(self.run(Fault()))
        assert self.state() == self.expected
        assert contents(self.place) == self.expected[0], "it left work files behind"

    def killed_at_request(self, number):
        left, lock = [number], threading.Lock()

        def strike(*_):
            with lock:
                left[0] -= 1
                for child in psutil.Process().children() if not left[0] else ():
                    child.kill()

        self.hub.on_request = strike
        try:
            return self.run(Fault())
        finally:
            self.hub.on_request = lambda *_: None

    def check_nothing_wrong_loads(self):
        """On the disk and on the Hub, what a loader opens is all old or all new."""
        places = list(zip(self.state(), self.before, self.expected, strict=True))
        for found, *allowed in places["--disk" in self.options :]:  # Then the disk lacks weights.
            for first in filter(None, map(_OPENED_FIRST.fullmatch, found)):
                own = [loaded_with(first[1], files) for files in (found, *allowed)]
                assert own[0] in own[1:], f"{first[0]} would load, and is neither old nor new"


def loaded_with(stem, files):
    return {
        name: data
        for name, data in files.items()
        if name.startswith(stem) and not name.endswith(("manifest.json", "README.md"))
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", type=int, default=40, help="for each scene")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("scenes", nargs="*", default=SCENES)
    arguments = parser.parse_args()
    pieces.PIECE_ELEMENTS, tasks.MOST_PIECES_IN_TASK = 20000, 4
    for name in arguments.scenes:
        with tempfile.TemporaryDirectory() as root, writable_hub(Path(root, "hub")) as hub:
            os.environ["XDG_CACHE_HOME"] = f"{root}/cache"
            scene, hits, seed = Scene(Path(root), name, hub), Counter(), arguments.seed
            try:
                while hits.total() < arguments.interruptions:
                    hits.update(scene.round(seed := seed + 1))
            except AssertionError as failure:
                failure.add_note(f"Repeat this round with --seed {seed - 1} '{name}'.")
                raise
        print(f"{name}: {hits.total()} interruptions survived: {dict(hits)}", flush=True)


if __name__ == "__main__":
    main()
