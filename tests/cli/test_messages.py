"""A message leads a user of other tools to our words, and no name in it can start a line."""

import json
import pickle
import re
import shlex

import pytest
from click.testing import CliRunner
from support.files import edit_json, edit_tensors, flip_bit

import streamq
from streamq import peer_words
from streamq.cli.main import main
from streamq.errors import bulleted
from streamq.planning.options import Options, settings_from

pytestmark = pytest.mark.quick
ODD = "a\nforged\n  - item\r\x1b[2J\u202e\u2028z"
ESCAPED = r"a\nforged\n  - item\r\x1b[2J\u202e\u2028z"


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("given", "lead"),
    [
        ("quantize a b --threads 32", "Use --workers"),
        ("verify a --threads=32", "Use --workers"),
        ("quantize a b -t 32", "Use --workers"),
        ("quantize a b --q-bits 4", "Use --bits"),
        ("quantize a b --q-group-size 32", "Use --group-size"),
        ("quantize a b --group_size 32", "Did you mean --group-size?"),
        ("quantize --hf-path a", "first argument"),
        ("quantize a --mlx-path b", "second argument"),
        ("quantize a --output_dir b", "second argument"),
        ("quantize a b --outtype q8_0", "Use --recipe"),
        ("quantize a b --scheme W4A16", "Use --recipe"),
        ("quantize a b --format gguf", "Use --to"),
        ("quantize a b --dry-run", "streamq plan"),
        ("quantize a b Q4_K_M 8", "after --recipe"),
        ("convert a b", "streamq quantize"),
        ("plan a --to vllm", "Use --to compressed-tensors"),
        ("plan a --to llama.cpp", "Use --to gguf"),
        ("plan a --to GGUF", "Use --to gguf"),
        ("plan a --to auto_round", "Use --to auto-round"),
        ("plan a --to awq", "--recipe W4A16"),
        ("plan a --to q4_k_m", "Use --recipe Q4_K_M"),
        ("plan a --to gguf:q4_k_m", "Use --recipe Q4_K_M"),
        ("plan a --method awq", "--method gptq"),
        ("plan a --method autoround", "--method tune"),
        ("plan a --recipe FP8_STATIC", "--recipe FP8, which has static scales, or --recipe FP8_DY"),
        ("plan a --recipe W4A4", "--recipe NVFP4, or --recipe NVFP4A16"),
        ("plan a --recipe int8", "Use --recipe W8A8, or --recipe W8A16"),
        ("plan a --recipe W4A16G32", "W4A16 --group-size 32"),
        ("plan a --recipe fp8-dynamic", "Did you mean FP8_DYNAMIC?"),
        ("plan a --recipe 4bit", "Use --bits 4"),
        ("plan a --recipe gptq", "--recipe W4A16"),
    ],
)
def test_a_word_of_another_tool_leads_to_ours(given, lead):
    ending = invoke(*shlex.split(given))
    assert ending.exit_code == 2
    assert lead in ending.stderr


@pytest.mark.parametrize("given", ["status a --threads 2", "quantize a b --seed 1"])
def test_no_lead_is_to_an_option_that_is_absent_or_unrelated(given):
    assert re.search(r"No such option: --\w+\.\n", invoke(*given.split()).stderr)


def test_every_lead_names_what_exists():
    tables = ("_OPTIONS", "_COMMANDS", "_TARGETS", "_SCHEMES", "_METHODS")
    text = " ".join(lead for table in tables for lead in getattr(peer_words, table).values())
    options = {name for each in main.commands.values() for p in each.params for name in p.opts}
    assert set(re.findall(r"--[a-z-]+", text)) <= options
    assert set(re.findall(r"`streamq (\w+)", text)) <= main.commands.keys()
    for option, value in re.findall(r"--(to|recipe|method|rule) '?([\w:=*-]+)", text):
        if not re.match(r"(TYPE|NAME|TARGET|FILE|PATTERN)\b", value):
            settings_from(Options("", **{option: value}))[0].check()


def test_a_path_cannot_start_a_line(shared_model, tmp_path):
    (file := tmp_path / ODD).touch()
    for arguments in (
        ("plan", tmp_path / f"{ODD}!"),
        ("plan", shared_model, "--recipe", file),
        ("plan", shared_model, f"--{ODD}"),
        ("status", "out", ODD),
        ("status", tmp_path / ODD),
        ("quantize", shared_model, file / "out"),
        ("quantize", shared_model, tmp_path / f"{ODD * 20}.gguf"),
    ):
        shown = invoke(*arguments).stderr
        assert ESCAPED in shown
        assert "\nforged" not in shown


def test_a_tensors_name_cannot_start_a_line(model):
    edit_tensors(model, lambda tensors: tensors.update({ODD: tensors["lm_head.weight"]}))
    with pytest.raises(streamq.InputError) as refusal:
        streamq.plan(model)
    _, item, _ = str(refusal.value).split("\n")
    assert item.startswith("  - ")
    assert ESCAPED in item
    assert invoke("plan", model).stderr == f"streamq: {refusal.value}\n"
    edit_json(model / "config.json", lambda config: config.update(model_type="new"))
    for command in ("inspect", "plan"):
        shown = invoke(command, model).stdout
        assert ESCAPED in shown
        assert "\nforged" not in shown


def test_an_error_keeps_its_lines_on_the_way_from_a_worker():
    error = pickle.loads(pickle.dumps(streamq.InputError(f"first:{bulleted([ODD])}last")))
    assert str(error).split("\n") == ["first:", f"  - {ESCAPED}", "last"]


def test_a_finished_job_says_that_it_did_not_rehash(shared_model, tmp_path):
    command = ("quantize", shared_model, tmp_path / "out", "--method", "rtn")
    assert "rehash" not in invoke(*command).stdout
    flip_bit(tmp_path / "out/model.safetensors", 8 * 100_000)
    assert re.search("did not rehash.*`streamq verify`", invoke(*command).stdout)
    assert "did not rehash" in json.loads(invoke(*command, "--json").stdout)["notes"][-1]
