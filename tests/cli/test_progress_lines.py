"""The lines that a log gets while a command works."""

from types import SimpleNamespace

import pytest

from streamq.cli import reporting
from streamq.sizes import MiB

pytestmark = pytest.mark.quick


def test_a_stage_that_comes_again_has_its_own_rate(monkeypatch, capsys):
    clock = SimpleNamespace()
    monkeypatch.setattr(reporting, "time", clock)
    show = reporting.ProgressDisplay()
    for seconds, done in enumerate([0, 8 * MiB] * 2):
        clock.monotonic = lambda now=seconds: now
        show("verifying", done, 8 * MiB)
    lines = capsys.readouterr().err.splitlines()
    assert "8.0 MiB/s" in lines[1]
    assert lines[2:] == lines[:2]
