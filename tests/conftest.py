import gc
import os
import re
import shutil
import signal
from fnmatch import fnmatchcase

import pytest
from generate_checkpoint import generate
from hypothesis import settings
from support import current_llama_cpp

import streamq
from streamq import notices
from streamq.planning import pieces

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

_SLOWEST_FILES = ("test_cluster", "test_remote", "test_compressed_tensors", "test_memory")


def pytest_collection_modifyitems(items):
    """A long file that started last would leave the other processes idle."""
    items.sort(key=lambda item: item.path.stem not in _SLOWEST_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Turns `slow_except` into `slow` on the other cases."""
    cases = yield
    if isinstance(cases, list) and cases and (mark := cases[0].get_closest_marker("slow_except")):
        kept = [[case for case in cases if fnmatchcase(case.callspec.id, id)] for id in mark.args]
        assert all(kept), f"{cases[0].originalname} lacks a case for one of {mark.args}"
        for case in set(cases).difference(*kept):
            case.add_marker("slow")
    return cases


def pytest_sessionstart():
    gc.set_threshold(50_000)  # As the command does.
    os.environ["STREAMQ_FLOAT32_PRODUCTS"] = "1"  # So that a tolerance holds on every CPU.
    current_llama_cpp.put_on_path()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.


def pytest_collection_finish():
    """Each full collection would otherwise go through all the objects of torch and transformers."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps streamq's cache out of the user's home, and the Hub's where it is."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_model(tmp_path_factory):
    """A small sharded MoE that no test may change."""
    return generate(tmp_path_factory.mktemp("shared") / "model", experts=12, shard_size=500_000)


@pytest.fixture
def model(shared_model, tmp_path):
    return shutil.copytree(shared_model, tmp_path / "model")


@pytest.fixture(scope="session")
def reference(shared_model, tmp_path_factory):
    """The unbroken output of `shared_model`, with the default options."""
    output = tmp_path_factory.mktemp("reference") / "out"
    streamq.quantize(shared_model, output)
    return output


@pytest.fixture(params=["out", "out.zarr"])
def any_output(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def told():
    """The notices that a user would hear."""
    heard = []
    with notices.heard_by(heard.append):
        yield heard


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 3000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skips((yield))


def _forbid_skips(report):
    """In CI, a check against a real runtime that did not run is a failure."""
    if report.skipped and re.search("STREAMQ_TEST_(RECIPES|PUBLISHED)", str(report.longrepr)):
        return report  # Data that a fresh clone cannot get.
    if report.skipped and os.environ.get("STREAMQ_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which STREAMQ_TEST_NO_SKIPS forbids: {report.longrepr}"
    return report
