"""Runs the command as users do."""

import json
import os
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "streamq"]


def start(*arguments, env=None):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )


def finish(process, expect=0):
    out, err = process.communicate(timeout=180)
    assert process.returncode == expect, err
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*arguments, expect=0, env=None):
    return finish(start(*arguments, env=env), expect)


def run_json(*arguments, expect=0, env=None):
    return json.loads(run(*arguments, "--json", expect=expect, env=env).stdout)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result
