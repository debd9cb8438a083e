"""What every stage promises: it resumes, notices a changed source, and leaves nothing behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from generate_checkpoint import generate
from support.files import contents, flip_bit, looks_finished
from support.methods import TRIAL, options_of, text_in, trial_method

import streamq
from streamq.api.quality import calibrate
from streamq.containers.local_folder import LocalFolder
from streamq.engine import tasks

# By case: the class, the name in its progress, and the options of a job that runs it.
STAGES = {
    "peaks": ("Peaks", "measuring", {"recipe": "NVFP4A16", "method": "rtn"}),
    "estimate": ("Estimate", "writing", {"method": "search"}),
    "a budget's estimate": ("Estimate", "estimating importance", {"method": "search", "bpw": 5}),
    "samples": ("Measurements", "measuring errors", {"method": "rtn", "bpw": 5}),
    "tuning": ("TuningStage", "tuning", {"method": "tune"}),
    "feedback": ("FeedbackStage", "gptq", {"method": "gptq"}),
    "calibration": ("CalibrationStage", "calibrate", None),
    "trial": (None, "measuring norms", {"method": TRIAL}),
}


class Case:
    def __init__(self, name, source, folder, monkeypatch):
        (_, self.label, self.options), self.source, self.folder = STAGES[name], source, folder
        self.patch = monkeypatch

    def run(self, name, halfway=lambda: None):
        """Returns the bytes of weights that it read."""
        output, reached, sizes, read = self.folder / name, [], [], LocalFolder.read
        output.mkdir(exist_ok=True)
        self.patch.setenv("XDG_CACHE_HOME", str(self.folder / f"cache-{name}"))

        def progress(label, done, total):
            if label == self.label and 0.6 * total <= done < total and not reached:
                reached.append(done)
                halfway()

        def counted(folder, span):
            sizes.append(span.size * (folder.root == self.source))
            return read(folder, span)

        common = {"workers": 1, "progress": progress}
        with self.patch.context() as patch:
            patch.setattr(LocalFolder, "read", counted)
            if self.options is None:
                text = text_in(self.folder)
                calibrate(self.source, output / "out.gguf", text=text, tokens=32, **common)
            else:
                options = self.options | options_of(self.options["method"], self.folder)
                options["group_size"] = 64 if "bpw" in options else None
                streamq.quantize(self.source, output, **options, **common)
        return sum(sizes)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages") / "model"
    return generate(folder, layers=4, experts=2, num_experts_per_tok=2)


@pytest.fixture(params=STAGES)
def case(request, source, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    with trial_method():
        yield Case(
            request.param, shutil.copytree(source, tmp_path / "model"), tmp_path, monkeypatch
        )


def stop():
    raise KeyboardInterrupt


def test_every_stage_has_a_case():
    texts = (path.read_text("utf-8") for path in Path(streamq.__file__).parent.rglob("[!.]*.py"))
    found = {name for text in texts for name in re.findall(r"^class (\w+)\(Stage\)", text, re.M)}
    assert found == {kind for kind, *_ in STAGES.values() if kind}


def test_it_resumes_with_less_work_to_the_same_bytes(case):
    whole = case.run("unbroken")
    with pytest.raises(KeyboardInterrupt):
        case.run("out", stop)
    assert not looks_finished(case.folder / "out")
    assert case.run("out") < whole
    assert contents(case.folder / "out") == contents(case.folder / "unbroken")
    assert not list(case.folder.glob("out/*streamq-work"))


def test_damaged_files_cost_only_time(case):
    case.run("unbroken")
    with pytest.raises(KeyboardInterrupt):
        case.run("out", stop)
    kept = [*case.folder.glob("out/*streamq-work/*/**/*"), *case.folder.glob("cache-out/*/*/*")]
    assert any(map(Path.is_file, kept))
    for path in filter(Path.is_file, kept):
        os.truncate(path, path.stat().st_size // 2)
    case.run("out")
    assert contents(case.folder / "out") == contents(case.folder / "unbroken")


def test_a_source_that_changes_meanwhile_stops_it(case):
    file = case.source / "model.safetensors"
    with pytest.raises(streamq.StreamqError, match="changed while it was being read"):
        case.run("out", lambda: flip_bit(file, 8 * (file.stat().st_size - 2)))
    assert not looks_finished(case.folder / "out")
    assert not (case.folder / "out/out.gguf").exists()


def test_a_budget_that_is_killed_in_its_estimate_leaves_only_work_to_resume(source, tmp_path):
    script = (
        "import os, sys, streamq\n"
        "def kill(label, done, total):\n"
        "    if label == 'estimating importance' and done > total / 2: os.kill(os.getpid(), 9)\n"
        "streamq.quantize(*sys.argv[1:], method='search', bpw=5, group_size=64, progress=kill)"
    )
    output, temporary = tmp_path / "out", tmp_path / "temporary"
    temporary.mkdir()
    env = os.environ | {"TMPDIR": str(temporary), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    killed = subprocess.run([sys.executable, "-c", script, source, output], env=env, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not list(temporary.iterdir())
    assert len(list(output.glob(".streamq-work/early/estimate/*.bin"))) == 3
    streamq.quantize(source, output, method="search", bpw=5, group_size=64)
    assert streamq.verify(output, source=source).ok
    assert not (output / ".streamq-work").exists()


def test_a_refusal_after_measuring_leaves_nothing(source, tmp_path, monkeypatch):
    def refuse(*_):
        raise streamq.InputError("refused")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("streamq.budget.fitting.allocate", refuse)
    with pytest.raises(streamq.InputError, match="refused"):
        streamq.quantize(source, tmp_path / "out", method="search", bpw=5, group_size=64)
    assert not (tmp_path / "out").exists()
