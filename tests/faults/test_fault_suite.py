import os
import subprocess
import sys
from pathlib import Path

import namespace_faults
import pytest
from saboteur import KINDS

HERE = Path(__file__).parent


@pytest.mark.slow_except("14-1")
@pytest.mark.parametrize(("interruptions", "slow_rounds"), [("14", "1"), ("42", "3")])
def test_a_part_of_the_fault_suite(interruptions, slow_rounds):
    paths = os.pathsep.join(map(str, (*HERE.parents[:2], HERE.parents[1] / "scripts")))
    options = ["--interruptions", interruptions, "--slow-rounds", slow_rounds]
    ending = subprocess.run(
        [sys.executable, HERE / "fault_suite.py", *options],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert ending.returncode == 0, ending.stderr
    assert all(repr(kind) in ending.stdout for kind in KINDS)


def test_a_part_of_the_faults_of_releases():
    paths = os.pathsep.join(map(str, (*HERE.parents[:2], HERE.parents[1] / "scripts")))
    scenes = ["update of splits", "release", "upload under --disk"]
    ending = subprocess.run(
        [sys.executable, HERE / "release_faults.py", "--interruptions", "3", *scenes],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert ending.returncode == 0, ending.stderr
    assert ending.stdout.count("interruptions survived") == len(scenes)


@pytest.mark.slow  # CI may lack the right to make namespaces, and allows no skips.
def test_a_part_of_the_faults_across_namespaces():
    paths = os.pathsep.join(map(str, (*HERE.parents[:2], HERE.parents[1] / "scripts")))
    ending = subprocess.run(
        [sys.executable, HERE / "namespace_faults.py", "--rounds", "4"],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    if ending.returncode == namespace_faults.REFUSED:
        pytest.skip(ending.stderr)
    assert ending.returncode == 0, ending.stderr
    assert all(repr(kind) in ending.stdout for kind in namespace_faults.KINDS)
