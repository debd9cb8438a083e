import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from generate_checkpoint import generate
from support.commands import COMMAND, finish, run, run_json, start, wait_until
from support.files import contents, edit_tensors, flip_bit, looks_finished
from support.interrupting import pieces_done

import streamq
from streamq.cli.main import main


@pytest.mark.quick
def test_help_loads_nothing_heavy():
    ending = run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "quantize" in ending.stdout
    assert not re.search(r"\b(numpy|numba|dask|rich)\b", ending.stderr)


@pytest.mark.quick
@pytest.mark.parametrize("name", main.commands)
def test_examples_parse_and_follow_help_and_mistakes(name):
    command = main.commands[name]
    helped, mistaken = (CliRunner().invoke(main, [name, option]) for option in ("--help", "--jsno"))
    assert mistaken.exit_code == 2
    assert "--json" in mistaken.stderr
    assert command.examples
    for example in command.examples:
        command.make_context(name, shlex.split(example.partition(">")[0]))
        assert f"streamq {name} {example}\n" in helped.stdout
        assert f"streamq {name} {example}\n" in mistaken.stderr


def test_a_narrow_terminal_gets_whole_summaries():
    shown = " ".join(CliRunner().invoke(main, ["-h"], terminal_width=50).stdout.split())
    for name, command in main.commands.items():
        assert f"{name} {command.help.splitlines()[0]}" in shown


def test_a_name_that_the_terminal_cannot_encode_is_escaped(shared_model, tmp_path):
    command = ["dequantize", str(shared_model), str(tmp_path / "模型")]
    ending = CliRunner(charset="latin-1").invoke(main, command, catch_exceptions=False)
    assert r"\u6a21\u578b" in ending.stdout
    assert "nothing quantized" in ending.stdout


def test_a_log_that_takes_nothing_hides_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "status", "/no/out", "--json"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    ending = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer, env=buffered)
    os.close(writer)
    assert ending.returncode == 2
    assert b"/no/out" in ending.stdout


def test_a_fault_of_the_system_is_no_traceback(shared_model, tmp_path):
    name = "x" * 300 + ".gguf"
    assert name in run_json("quantize", shared_model, tmp_path / name, expect=1)["error"]


def test_a_plan_loads_no_compiler(shared_model):
    assert "numba" not in run("plan", shared_model, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr


def test_every_command_speaks_text_and_json(shared_model, tmp_path):
    store, output = tmp_path / "s.zarr", tmp_path / "out"
    planned = run_json("plan", shared_model, "--bits", "3")
    assert "model.layers.*.mlp.switch_mlp.up_proj.weight" in run("plan", shared_model).stdout
    made = run_json("quantize", shared_model, store, "--bits", "3")
    for key in ("output_bytes", "bits_per_weight", "fingerprint"):
        assert made[key] == planned[key]
    exported = run("export", store, output)
    assert re.search(r"writing: .* of .*/s, .* left\n", exported.stderr)
    assert "\x1b" not in exported.stderr
    assert "nothing to do" in run("quantize", shared_model, output, "--bits", "3").stdout
    assert run_json("status", output)["state"] == "finished"
    assert run("status", output).stdout.startswith("finished")
    assert run_json("inspect", shared_model)["bits_per_weight"] == 16
    assert "affine-3-g64" in run("inspect", output).stdout
    assert run_json("verify", output, "--source", shared_model)["relative_error"] == pytest.approx(
        made["relative_error"], 1e-4
    )
    flip_bit(output / "model.safetensors", 8 * 100_000)
    assert "damaged: model." in run("verify", output, expect=1).stdout
    assert "repaired: model." in run("verify", output, "--source", shared_model, "--repair").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ("quantize", "only-one"),
        ("quantize", "/no/model", "/no/out"),
        ("plan", "", "--bits", "four"),
        ("plan", ""),
        ("status", "/no/out"),
        ("verify", "/no/out", "--repair"),
        ("inspect", "nothing://here"),
    ],
    ids=" ".join,
)
def test_bad_usage_exits_with_2(arguments):
    assert run(*arguments, expect=2).stderr


@pytest.mark.quick
def test_an_error_is_json_too():
    error = run_json("plan", "/no/model", expect=2)
    assert error["exit_code"] == 2
    assert "/no/model" in error["error"]


def test_names_cannot_drive_the_terminal(model):
    name = "\x1b]0;title\x07[red]x"
    edit_tensors(model, lambda tensors: tensors.update({name: tensors["lm_head.weight"]}))
    for text in (run("inspect", model).stdout, run("plan", model, expect=2).stderr):
        assert r"\x1b]0;title\x07[red]x" in text


def test_a_terminal_gets_a_bar(shared_model, tmp_path):
    master, terminal = pty.openpty()
    command = [*COMMAND, "quantize", shared_model, tmp_path / "out"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command, stderr=terminal, stdout=terminal, env=env)
    shown = b""
    while b"bits per weight" not in shown:
        shown += os.read(master, 65536)
    assert process.wait() == 0
    os.close(master)
    os.close(terminal)
    assert "━" in shown.decode()
    assert re.search(rb"iB/s, .* left", shown)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_signal_and_a_rerun_give_the_unbroken_bytes(number, code, tmp_path):
    source = generate(tmp_path / "m", layers=12, width=128, experts=256)
    job = start("quantize", source, tmp_path / "out", "--workers", "1")
    wait_until(
        lambda: (
            list(tmp_path.glob("out/.streamq-work/*/journal-*")) and pieces_done(tmp_path / "out")
        )
    )
    job.send_signal(number)
    finish(job, code)
    assert not looks_finished(tmp_path / "out")
    assert run_json("quantize", source, tmp_path / "out", "--workers", "3")["pieces_resumed"]
    streamq.quantize(source, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.quick
def test_the_public_names():
    code = "import streamq; print(*sorted(n for n in streamq.__all__ if getattr(streamq, n)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        *("Calibration", "Evaluation", "InputError", "Inspection", "JobResult", "PlanSummary"),
        *("RecipeText", "ReleaseResult", "Report", "Status", "StreamqError", "Verification"),
        *("__version__", "calibrate", "dequantize", "evaluate", "export", "inspect", "open"),
        *("plan", "quantize", "recipe", "release", "report", "status", "verify"),
    ]
