"""The llama.cpp that streamq follows. Without it, tests use whichever is on PATH."""

import os
from pathlib import Path

import pytest

_NAMED = os.environ.get("STREAMQ_TEST_LLAMA_CPP")
FOLDER = Path(_NAMED).absolute() if _NAMED else None


def put_on_path():
    if FOLDER:
        os.environ["PATH"] = f"{FOLDER / 'build' / 'bin'}{os.pathsep}{os.environ['PATH']}"


def needs_current_llama_cpp(test):
    """Such a test is slow too, since CI has only the older, packaged build."""
    absent = pytest.mark.skipif(not FOLDER, reason="needs STREAMQ_TEST_LLAMA_CPP")
    return pytest.mark.slow(absent(test))


def source_text(path):
    return (FOLDER / "src" / path).read_text()
