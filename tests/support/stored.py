"""The samples in tests/stored, which releases wrote."""

import hashlib
import json
import os
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import streamq

_SAMPLES = Path(__file__).parents[1] / "stored/version-1"
# Jobs that 991e5a5 got SIGKILL in, with their options and what an unbroken run gave.
KILLED_JOBS = json.loads((_SAMPLES / "991e5a5/jobs.json").read_text())


def copy_of_samples(folder):
    return shutil.copytree(_SAMPLES, folder / "stored")


@contextmanager
def never_moved(file):
    """Gives `file` the times and inode that it had when the sample was written."""
    real = os.stat

    def stat(path, **options):
        found = real(path, **options)
        if str(path) != str(file):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_mtime_ns": 1, "st_ctime_ns": 2, "st_ino": 3})

    with mock.patch("os.stat", stat):
        yield


def resume_killed_job(stored, name, on_progress=lambda stage: None):
    """Returns the result, and the first (done, total) that each stage reported."""
    job, stages = KILLED_JOBS[name], {}

    def progress(stage, done, total):
        stages.setdefault(stage, (done, total))
        on_progress(stage)

    with chdir(stored), never_moved(stored / "two-layers/model.safetensors"):
        result = streamq.quantize(
            stored / job["source"],
            stored / "991e5a5" / name,
            progress=progress,
            **job["options"],
        )
    assert result.fingerprint == job["fingerprint"]
    # A warning may have gained advice, and one may say what a newer job would do better.
    warnings = [warning for warning in result.warnings if "an earlier streamq" not in warning]
    assert all(now.startswith(then) for now, then in zip(warnings, job["warnings"], strict=True))
    assert result.pieces_resumed == job["pieces_done"]
    return result, stages


def assert_as_unbroken(result, name):
    output = Path(result.output)
    files = [output] if output.is_file() else [*output.glob("*.safetensors"), *output.glob("*/c.*")]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
    assert digest[:16] == KILLED_JOBS[name]["weights"]
    assert result.relative_error == pytest.approx(KILLED_JOBS[name]["relative_error"], 1e-4)
