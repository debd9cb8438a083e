"""Asks vLLM's loader about outputs. It runs in an environment of its own."""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest

_LOADER = Path(__file__).parents[1] / "runtimes" / "vllm_loader.py"


def vllm_verdicts(folders, *options):
    """One for each folder, as vllm_loader.py describes them. Starting it takes about 10 s."""
    python = os.environ.get("STREAMQ_TEST_VLLM", "")
    if not Path(python).is_file():
        pytest.skip("STREAMQ_TEST_VLLM names no Python with vLLM")
    run = subprocess.run([python, _LOADER, *options, *folders], capture_output=True, text=True)
    assert not run.returncode, run.stderr[-5000:]
    return [json.loads(line) for line in run.stdout.splitlines()]


def value_errors(output, source):
    """By parameter, the relative error between two verdicts that were made with --sketches.

    Rounding to 4 bits gives about 0.12, and values in the wrong place about 1.
    """
    return {
        name: math.dist(output["sketches"][name], sketch) / (math.hypot(*sketch) or 1)
        for name, sketch in source["sketches"].items()
    }
