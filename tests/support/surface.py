"""All that programs may rely on, one fact a line, found only by using streamq from outside."""

import dataclasses
import inspect
import json
import re
import shutil
import typing
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner
from generate_checkpoint import generate

import streamq
from streamq.cli.main import main
from support.files import edit_tensors, flip_bit

# Between them, these fill every list and every optional object in the results.
_RUNS = {
    "plan": "plan model --group-size 128 --recipe rules.toml --explain o_proj",
    "quantize": "quantize model out.zarr --method rtn",
    "export": "export out.zarr out",
    "dequantize": "dequantize out plain",
    "recipe": "recipe model",
    "recipe --list": "recipe --list",
    "inspect": "inspect out",
    "status": "status out",
    "report": "report out",
    "calibrate": "calibrate model imatrix.gguf --tokens 2",
    "eval": "eval model out --text text --tokens 4 --context 2",
    "verify": "verify out",
    "release": "release model release --make mlx-4 --method rtn --no-eval",
    "status of a release": "status release",
}
_FAILURES = {
    "verify of damage": "verify damaged",
    "verify --repair": "verify damaged --repair --source model",
    "bad input": "plan nothing",
    "bad usage": "plan",
    "failed work": "quantize model text/out",
}


def facts(folder):
    with chdir(folder):
        return sorted({*_exports(), *_commands(), *_outcomes()})


def _exports():
    for name in streamq.__all__:
        yield f"streamq.{name}"
        value = getattr(streamq, name)
        if dataclasses.is_dataclass(value):
            yield from _fields(name, value)
        elif inspect.isclass(value):
            yield f"streamq.{name} is a {value.__base__.__name__}, exit_code {value.exit_code}"
        elif callable(value):
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                default = "" if each.default is each.empty else f"={each.default!r}"
                way = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place}"
                yield f"streamq.{name}({each.name}{default}): {way}"


def _fields(path, kind):
    for inner in typing.get_args(kind):
        yield from _fields(path, inner)
    if dataclasses.is_dataclass(kind):
        for place, field in enumerate(dataclasses.fields(kind)):
            default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
            yield f"streamq.{path}.{field.name}{default}: field {place}"
            yield from _fields(f"{path}.{field.name}", field.type)


def _commands():
    for name, command in {"streamq": main, **main.commands}.items():
        for place, each in enumerate(command.params):
            info = each.to_info_dict()
            traits = [t for t in ("required", "multiple", "is_flag") if info.get(t)]
            stated = re.findall(r"\[default: (\S*)\]", info.get("help") or "")
            traits += [f"default {value}" for value in [info["default"], *stated] if value]
            is_option = info["param_type_name"] == "option"
            for spelling in each.opts if is_option else [f"argument {place} x {each.nargs}"]:
                yield f"{name} {spelling}: {', '.join([each.type.name, *traits])}"


def _outcomes():
    model = generate(Path("model"), layers=1, experts=4)
    unneeded = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    edit_tensors(model, lambda tensors: tensors.update(unneeded))
    rule = '[[rule]]\nname = "{}"\ncodec = "copy"\n'
    Path("rules.toml").write_text(rule.format("o_proj") + rule.format("nothing"))
    Path("text").write_text("w1 w2 w3 w4 w5")
    for label, command in _RUNS.items():
        yield from _run(label, command)
    weights = shutil.copytree("out", Path("damaged")) / "model.safetensors"
    flip_bit(weights, 8 * weights.stat().st_size - 1)
    for label, command in _FAILURES.items():
        yield from _run(label, command)
    with mock.patch("os.stat", side_effect=KeyboardInterrupt):
        interrupted = list(_run("an interruption", "status out"))
    yield from interrupted


def _run(label, command):
    ending = CliRunner().invoke(main, [*command.split(), "--json"], catch_exceptions=False)
    yield f"{label} exits with {ending.exit_code}"
    yield from _keys(f"{label} --json ", json.loads(ending.stdout or "{}"))


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (inner := f"{path}.{'N' if key.isdecimal() else key}")
            yield from _keys(inner, item)
