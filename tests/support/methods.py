"""Options for each method, and a trial method that is added as a contributor would add one."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from streamq import defaults, methods

TRIAL = "norms"


@contextmanager
def trial_method():
    with pytest.MonkeyPatch.context() as patch:
        folder = Path(__file__).with_name("trial_method")
        patch.setattr(methods, "__path__", [*methods.__path__, str(folder)])
        patch.setitem(defaults.METHODS, TRIAL, "a trial")  # The one line elsewhere.
        yield


def text_in(folder):
    pytest.importorskip("torch")
    path = folder / "text.txt"
    path.write_text(" ".join(f"w{3 + number * 7 % 90}" for number in range(64)))
    return path


def options_of(method, folder):
    own = {"text": text_in(folder), "tokens": 32} if method in ("gptq", "tune") else {}
    return {"method": method, **own} | ({"iters": 2} if method == "tune" else {})
