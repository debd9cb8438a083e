"""Measures outputs, and keeps each result in a file, so that a run goes on where one stopped."""

import fcntl
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import snapshot_download
from quality_jobs import Inputs, Job

from streamq.api import quality
from streamq.containers.checksums import checksum

CALIBRATION_TOKENS = 8192


class Trial(NamedTuple):
    text: str
    tokens: int


class Result(NamedTuple):
    divergence: float
    by_sequence: list[float]
    standard_error: float | None
    top1_agreement: float
    weight_bytes: int


class Bench:
    """Of one model. Several processes may share the folder `keep`."""

    def __init__(self, model: str, keep: Path, scratch: Path, calibration: str, most_tokens: int):
        self.model, self.scratch = model, scratch
        self.keep = keep / model.rpartition("/")[2]
        self.keep.mkdir(parents=True, exist_ok=True)
        self.calibration = Trial(calibration, min(CALIBRATION_TOKENS, most_tokens))
        self._references: dict[Trial, Any] = {}

    @cached_property
    def source(self) -> Path:
        patterns = ["*.json", "*.safetensors", "*.txt", "*.md"]
        return Path(snapshot_download(self.model, allow_patterns=patterns))

    def result(self, job: Job, trial: Trial) -> Result | None:
        path = self._path(job.name, trial, "json")
        return Result(**json.loads(path.read_text())) if path.exists() else None

    def measure(self, job: Job, trials: Sequence[Trial], wait: bool) -> None:
        """Without `wait`, a job that another process has begun is passed over."""
        with self._claimed(job.name, wait) as is_ours:
            if not is_ours or not (left := [t for t in trials if not self.result(job, t)]):
                return
            started = time.monotonic()
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                output = job.make(Inputs(self.source, Path(folder), self._imatrix))
                for trial in left:
                    self._score(job, trial, output)
            print(
                f"{self.keep.name} {job.name}: {time.monotonic() - started:.0f} s", file=sys.stderr
            )

    def forget_references(self) -> None:
        self._references.clear()

    def _score(self, job: Job, trial: Trial, output: Path) -> None:
        if trial not in self._references:
            self._references[trial] = quality.reference_pass(
                self.source, text=self._text_file(trial), tokens=trial.tokens
            )
        found = quality.quality_of(self._references[trial], output)
        if not (scores := found.scores):
            raise RuntimeError(f"{job.name}: {' '.join(found.notes)}")
        result = Result(
            scores.kl_divergence,
            scores.kl_by_sequence,
            scores.kl_standard_error,
            scores.top1_agreement,
            found.weight_bytes,
        )
        draft = self._path(job.name, trial, "draft")
        draft.write_text(json.dumps(result._asdict()))
        draft.replace(self._path(job.name, trial, "json"))

    def _imatrix(self) -> Path:
        trial = self.calibration
        path = self._path("imatrix", trial, "gguf")
        with self._claimed("imatrix", wait=True):
            if not path.exists():
                quality.calibrate(
                    self.source, path, text=self._text_file(trial), tokens=trial.tokens
                )
        return path

    def _text_file(self, trial: Trial) -> Path:
        path = self.scratch / "text.txt"
        path.write_text(trial.text, encoding="utf-8")
        return path

    def _path(self, name: str, trial: Trial, suffix: str) -> Path:
        text = checksum(trial.text.encode())[:8]
        return self.keep / f"{quote(name, safe='=,')}.{text}-{trial.tokens}.{suffix}"

    @contextmanager
    def _claimed(self, name: str, wait: bool) -> Iterator[bool]:
        with (self.keep / f".{quote(name, safe='=,')}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield False
            else:
                yield True
