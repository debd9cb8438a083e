"""An option is listed in four places, and one that is missing from any would be ignored."""

import dataclasses
import inspect

import pytest

import streamq
from streamq.api import jobs
from streamq.cli.main import main
from streamq.engine.runners.resources import Resources
from streamq.planning.options import Options

pytestmark = pytest.mark.quick

OPTIONS = {field.name: field for field in dataclasses.fields(Options)}
ELSEWHERE = {"restart", "update", "explain"} | set(Resources.__dataclass_fields__)


@pytest.mark.parametrize("name", ["quantize", "plan"])
def test_a_function_its_command_and_the_planner_know_the_same_options(name):
    parameters = inspect.signature(getattr(streamq, name)).parameters
    assert parameters.keys() - ELSEWHERE == OPTIONS.keys()
    for field in OPTIONS.values():
        if (parameter := parameters[field.name]).kind is parameter.KEYWORD_ONLY:
            assert (parameter.annotation, parameter.default) == (field.type, field.default)
    flags = {flag.name for flag in main.commands[name].params}
    assert flags - {"as_json"} == parameters.keys() - {"client", "progress"}


@pytest.mark.parametrize("name", ["quantize", "plan"])
def test_each_option_reaches_the_planner(name, monkeypatch):
    def planner(options, *_):
        raise LookupError(options)

    monkeypatch.setattr(jobs, "Planner", planner)
    with pytest.raises(LookupError) as seen:
        getattr(streamq, name)(**{option: option for option in OPTIONS})
    assert dataclasses.asdict(seen.value.args[0]) == {option: option for option in OPTIONS}
