"""Real `dask scheduler` and `dask worker` processes, on loopback only."""

import json
import os
import subprocess
import sys

from distributed import Client

from support.commands import wait_until

_DASK = [sys.executable, "-m", "dask"]
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, env=None, protocol="tcp"):
        self.folder, self.env, self.processes = folder, env or {}, []
        self.file = folder / "scheduler.json"
        self.protocol = ["--protocol", protocol]
        self.scheduler = self._start("scheduler", "--port", "0")
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def _start(self, role, *options, env=None):
        command = [*_DASK, role, *_LOOPBACK, *self.protocol, "--scheduler-file", self.file]
        with (self.folder / f"{role}-{len(self.processes)}.log").open("w") as log:
            process = subprocess.Popen(
                [*command, *options],
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | self.env | (env or {}),
            )
        self.processes.append(process)
        return process

    def add_worker(self, threads=1, env=None):
        name = f"worker-{len(self.processes)}"
        options = ["--no-nanny", "--nthreads", str(threads), "--name", name]
        worker = self._start("worker", *options, env=env)
        wait_until(lambda: name in self.client.run(lambda dask_worker: dask_worker.name).values())
        return worker

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close(timeout=2)
        for process in self.processes:
            process.kill()
            process.wait()
