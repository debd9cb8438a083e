"""Runs the command in a forked process that meets a fault at a chosen file operation."""

import errno
import json
import os
import random
import signal
import sys
import threading
import time
from dataclasses import dataclass

from streamq.cli.main import main
from streamq.engine import tasks

KINDS = ("kill", "torn write", "ctrl-c", "sigterm", "full disk", "torn journal", "power cut")
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")


@dataclass
class Fault:
    kind: str | None = None
    at: int = 0  # The file operation, counted from 1.
    seed: int = 0
    piece_seconds: float = 0.0
    sync_seconds: float = 0.0


@dataclass
class Ending:
    code: int
    out: str
    err: str
    operations: int
    made: list[int]  # The pieces that it encoded.


class _Saboteur:
    def __init__(self, fault, output, log):
        self.fault, self.output, self.log = fault, str(output), log
        self.random = random.Random(fault.seed)
        self.lock = threading.RLock()
        self.operations = 0
        self.unsynced = {}  # From an inode to its open file and the ranges not yet synced.
        self.pwrite, self.fsync, self.receipt = os.pwrite, os.fsync, tasks.Receipt

    def install(self):
        os.pwrite, os.fsync, tasks.Receipt = self.write, self.sync, self.note_piece
        sys.addaudithook(self.audit)

    def audit(self, event, arguments):
        creates = event == "open" and arguments[2] & os.O_CREAT
        if (creates or event in _CHANGES) and str(arguments[0]).startswith(self.output):
            self.step(needs_space=bool(creates))

    def note_piece(self, number, *fields):
        time.sleep(self.fault.piece_seconds)
        os.write(self.log, b"piece %d\n" % number)
        return self.receipt(number, *fields)

    def write(self, descriptor, data, offset):
        with self.lock:
            partly = self.fault.kind in ("torn write", "full disk")
            if partly and self.operations + 1 == self.fault.at:
                self.pwrite(descriptor, data[: self.random.randrange(len(data))], offset)
            self.step(needs_space=True)
            if self.fault.kind == "power cut":
                inode = os.fstat(descriptor).st_ino
                if inode not in self.unsynced:
                    self.unsynced[inode] = os.dup(descriptor), []
                self.unsynced[inode][1].append((offset, len(data)))
            return self.pwrite(descriptor, data, offset)

    def sync(self, descriptor):
        # Only the model above loses data here, so a real sync would just slow the suite.
        with self.lock:
            self.step(needs_space=False)
            if entry := self.unsynced.pop(os.fstat(descriptor).st_ino, None):
                os.close(entry[0])
        if self.fault.sync_seconds and threading.current_thread().name == "journal":
            time.sleep(self.fault.sync_seconds)

    def step(self, needs_space):
        with self.lock:
            self.operations += 1
            os.write(self.log, b"operation\n")
            kind = self.fault.kind
            if kind == "full disk":
                if needs_space and self.operations >= self.fault.at:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            elif kind and self.operations == self.fault.at:
                self.strike(kind)

    def strike(self, kind):
        if kind == "power cut":
            for descriptor, ranges in self.unsynced.values():
                for offset, size in ranges:
                    if self.random.random() < 0.7:
                        self.pwrite(descriptor, bytes(size), offset)
        number = {"ctrl-c": signal.SIGINT, "sigterm": signal.SIGTERM}.get(kind, signal.SIGKILL)
        os.kill(os.getpid(), number)


def run_with(fault, arguments, output, scratch):
    log, out, err = (scratch / name for name in ("log", "stdout", "stderr"))
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        code = 70
        try:
            sys.stdout, sys.stderr = out.open("w", buffering=1), err.open("w", buffering=1)
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
            _Saboteur(fault, output, descriptor).install()
            main([*map(str, arguments), "--json"])
        except SystemExit as ending:
            code = ending.code
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    lines = log.read_text().splitlines()
    made = [int(line.split()[1]) for line in lines if line.startswith("piece")]
    return Ending(code, out.read_text(), err.read_text(), lines.count("operation"), made)


def result_of(ending):
    assert ending.code == 0, ending.err
    return json.loads(ending.out)
