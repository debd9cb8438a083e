"""Each key of each family's config, spoilt in turn: a plan comes out, or our own error."""

import copy
import json
import os
import random
import shutil
from contextlib import suppress

import pytest
from generate_checkpoint import write_checkpoint
from support.family_configs import config_of, tensors_of
from support.targets import TARGETS
from support.tokenizer_files import write_byte_bpe

import streamq
from streamq.families.registry import family_names, load_family
from streamq.models.config import read_config

TRIES = int(os.environ.get("STREAMQ_TEST_MUTATIONS", "40"))  # For each family.
ABSENT = object()
VALUES = (
    ABSENT,
    None,
    "8",
    "\ud800",
    [[]],
    {"a": {}},
    True,
    2.0,
    float("nan"),
    0,
    -1,
    2**31,
    10**400,
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_byte_bpe(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def paths_in(value, path=()):
    """Of a list, only the first entry."""
    keys = value if isinstance(value, dict) else [0] * (isinstance(value, list) and bool(value))
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


def mutated(config, path, value):
    config = inner = copy.deepcopy(config)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    if value is ABSENT:
        del inner[path[-1]]
    return config


@pytest.mark.parametrize("family", family_names())
def test_nothing_but_our_own_errors_comes_out(family, tokenizer, tmp_path):
    config = read_config(config_of(family), "", load_family(family)).values  # With every default.
    source = write_checkpoint(tmp_path / "m", config, tensors_of(family), None)
    shutil.copytree(tokenizer, source, dirs_exist_ok=True)
    assert streamq.plan(source).quantized_share > 0.5
    assert not [w for w in streamq.plan(source, to="bf16", bits=16).warnings if "implies" in w]

    cases = [(path, v, to) for path in paths_in(config) for v in VALUES for to in TARGETS]
    failures, planned = [], 0
    for path, value, target in random.Random(0).sample(cases, min(TRIES, len(cases))):
        (source / "config.json").write_text(json.dumps(mutated(config, path, value)))
        try:
            with suppress(streamq.InputError):
                streamq.plan(source, to=target, bits=16 if target == "bf16" else 8)
                planned += 1
        except Exception as error:
            failures.append(f"{path} = {value!r:.20} for {target}: {error!r:.150}")
    assert not failures, "\n".join(failures)
    assert planned > 0.1 * min(TRIES, len(cases)), "nearly every config was refused"
