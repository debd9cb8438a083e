"""Seeded faults in jobs whose only worker is in another network namespace than the driver."""

import argparse
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import namespaces
from distributed import SchedulerPlugin
from generate_checkpoint import generate
from support.cluster import Cluster
from support.commands import COMMAND, run, wait_until
from support.files import contents

import streamq

KINDS = ("stalled link", "dropped link", "killed worker", "killed driver")
OUTPUTS = {"gguf": "m.gguf", "mlx": "m"}
REFUSED = 77  # The exit code where there are no namespaces.
DELAY = 0.08  # Of the link. It makes a small job last long enough to be struck.
MOST_RUNS = 4
PATIENCE = 300


class TaskCount(SchedulerPlugin):
    name, finished = "task-count", 0

    def transition(self, key, start, finish, *_, **__):
        self.finished += (start, finish) == ("processing", "memory")


class Suite:
    def __init__(self, root, cluster):
        self.root, self.cluster = root, cluster
        self.source = generate(root / "model", layers=4, for_gguf=True, shard_size=20_000_000)
        for target, name in OUTPUTS.items():
            run("quantize", self.source, root / target / name, "--to", target)
        self.link, self.ports = namespaces.Link(DELAY), itertools.count(9000)
        self.scheduler = int(cluster.address.rpartition(":")[2]), root / "scheduler.socket"
        self.link.relay(*reversed(self.scheduler))
        cluster.client.register_plugin(TaskCount())
        self.start_worker()
        wait_until(cluster.client.nthreads)
        (far,) = cluster.client.run(os.readlink, "/proc/self/ns/net").values()
        assert far != str(Path("/proc/self/ns/net").readlink())

    def spawn(self, command, log):
        with log.open("w") as stream:
            process = subprocess.Popen(command, stdout=stream, stderr=stream, cwd=self.root)
        self.cluster.processes.append(process)  # It ends with the cluster.
        return process

    def start_worker(self):
        port = next(self.ports)
        ends = port, self.root / f"{port}.socket"
        self.link.relay(*ends)
        program = sys.executable, namespaces.__file__, *self.scheduler, *ends
        self.worker = self.spawn(namespaces.in_new_namespace(*program), self.root / f"{port}.log")

    def far_tasks(self):
        return self.cluster.client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.plugins["task-count"].finished
        )

    def wait_for(self, condition):
        """A Dask worker exits when it loses its scheduler, so this starts another."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"the job hangs:\n{self.log.read_text()}"
            if self.worker.poll() is not None:
                self.start_worker()
            time.sleep(0.05)

    def strike(self, kind, driver, draw):
        if kind.startswith("killed"):
            victim = self.worker if kind == "killed worker" else driver
            victim.kill()
            victim.wait()
        else:
            (self.link.stall if kind == "stalled link" else self.link.drop)()
            time.sleep(draw.uniform(0.5, 4))
            self.link.restore()

    @property
    def log(self):
        return self.root / "driver.log"

    def round(self, seed):
        """One job, struck once and then finished. Returns the fault, and the number of runs."""
        draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
        target = [*OUTPUTS][(seed + seed // len(KINDS)) % len(OUTPUTS)]
        output = self.root / "round" / OUTPUTS[target]
        command = [*COMMAND, "quantize", self.source, output, "--to", target]
        command += ["--scheduler", self.cluster.address]
        tasks_before, share = self.far_tasks(), draw.uniform(0.01, 0.6)

        driver = self.spawn(command, self.log)
        self.wait_for(lambda: driver.poll() is not None or share_done(output) >= share)
        assert driver.poll() is None, f"the job ended before the fault:\n{self.log.read_text()}"
        assert share_done(output) < 1, "too short a job to show anything"
        self.strike(kind, driver, draw)
        for runs in itertools.count(1):
            self.wait_for(lambda driver=driver: driver.poll() is not None)
            printed = self.log.read_text()
            assert "Traceback" not in printed, printed
            if not driver.returncode:
                break
            if (kind, runs) != ("killed driver", 1):
                assert driver.returncode == 1 and "streamq: " in printed, printed
            assert runs < MOST_RUNS, printed
            driver = self.spawn(command, self.log)

        assert contents(output.parent) == contents(self.root / target)
        assert self.far_tasks() > tasks_before, "the far worker did nothing"
        shutil.rmtree(output.parent)
        return kind, runs


def share_done(output):
    try:
        status = streamq.status(output)
    except streamq.InputError:
        return 0
    return status.pieces_done / max(1, status.pieces)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        if reason := namespaces.refusal():
            print(f"Not run: this system refuses network namespaces ({reason}).", file=sys.stderr)
            sys.exit(REFUSED)
        command = namespaces.in_new_namespace(sys.executable, *sys.argv, "--inside")
        os.execvp(command[0], command)

    namespaces.raise_loopback()
    hits, reruns = Counter(), 0
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {"XDG_CACHE_HOME": f"{root}/cache", "DASK_TEMPORARY_DIRECTORY": root}
        with Cluster(Path(root)) as cluster:
            suite = Suite(Path(root), cluster)
            for seed in range(arguments.seed, arguments.seed + arguments.rounds):
                try:
                    kind, runs = suite.round(seed)
                except AssertionError as failure:
                    failure.add_note(f"Repeat this round with --seed {seed} --rounds 1.")
                    raise
                hits[kind] += 1
                reruns += runs - 1
    print(f"{hits.total()} faults across namespaces survived, with {reruns} reruns: {dict(hits)}")


if __name__ == "__main__":
    main()
