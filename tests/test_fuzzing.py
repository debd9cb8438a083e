"""The fuzzer finds what it is there to find."""

import json
import sys

import psutil
import pytest
from support.fuzzing import TooSlow, capped, fuzz, mutate_json

from streamq import InputError


def test_an_error_that_is_not_ours_fails():
    with pytest.raises(pytest.fail.Exception, match="KeyError"):
        fuzz("careless", b'{"a": [1]}', mutate_json, lambda data: json.loads(data)["a"], 50)


def test_refusing_every_mutant_fails():
    def attempt(data):
        if data != b"[1]":
            raise InputError("refused")

    with pytest.raises(pytest.fail.Exception, match="every mutant was refused"):
        fuzz("fussy", b"[1]", mutate_json, attempt, 50)


def test_an_endless_loop_is_stopped():
    with pytest.raises(TooSlow), capped(seconds=0.02):
        while True:
            pass


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit")
def test_a_large_allocation_is_stopped():
    reusable = psutil.Process().memory_info().data  # Earlier tests leave free space in the heap.
    with pytest.raises(MemoryError), capped(memory=2**26):
        bytearray(reusable + 2**28)
