import os
import subprocess
import sys
from pathlib import Path

from saboteur import KINDS

HERE = Path(__file__).parent


def test_a_quick_part_of_the_fault_suite():
    paths = os.pathsep.join(map(str, (*HERE.parents[:2], HERE.parents[1] / "scripts")))
    options = ["--interruptions", "42", "--slow-rounds", "3"]
    ending = subprocess.run(
        [sys.executable, HERE / "fault_suite.py", *options],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert ending.returncode == 0, ending.stderr
    assert all(repr(kind) in ending.stdout for kind in KINDS)
