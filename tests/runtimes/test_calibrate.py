"""`streamq calibrate`: its values against llama-imatrix's, and what it survives and refuses."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import recipe_families
import tiny_gguf_models
import tiny_moe_models
from click.testing import CliRunner
from generate_checkpoint import generate
from llama_oracle import gguf, needs_llama_cpp
from peak_memory import measure
from streamed import opened
from support.files import edit_tensors
from support.tokenizer_files import TEXTS

import streamq
from streamq.api.quality import calibrate
from streamq.cli.main import main
from streamq.forward import forward_pass as runner
from streamq.forward.memory import Batching
from streamq.forward.texts.drawing import FROM_START
from streamq.importance.imatrix import read_imatrix
from streamq.importance.imatrix_names import ImatrixNames
from streamq.models.roles import Role
from streamq.sizes import MiB

SMALL = {"tokens": 96, "context": 32}
UNDER_THE_SMALLEST_CAP = """
import pathlib, re, sys
from streamq import InputError
from streamq.api.quality import calibrate
source, folder = sys.argv[1], pathlib.Path(sys.argv[2])
try:
    calibrate(source, folder / "imatrix.gguf", text=sys.argv[3], tokens=1024, memory="100MiB")
except InputError as refusal:
    cap = re.search("smallest cap .* --memory (.*)MiB", str(refusal))[1]
calibrate(source, folder / "imatrix.gguf", text=sys.argv[3], tokens=1024, memory=f"{cap}MiB")
(folder / "cap").write_text(cap)
"""


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return tiny_gguf_models.write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(autouse=True)
def words(tmp_path_factory, monkeypatch):
    """In place of the built-in text, which is all unknown words to a generated tokenizer."""
    path = tmp_path_factory.mktemp("words") / "words.txt"
    path.write_text(" ".join(f"w{n}" for n in np.random.default_rng(0).integers(3, 100, 1024)))
    monkeypatch.setattr("streamq.api.quality.CALIBRATION", path)
    return path


def arrays_in(file):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(file).tensors}


def interrupt(model, output, layers_done, **options):
    calls = iter(range(layers_done))

    def progress(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(model, output, **SMALL | options, progress=progress)
    assert not output.exists()


@needs_llama_cpp
@pytest.mark.parametrize("case", ["llama", "granitemoe", "gpt-oss"])
def test_llama_cpp_measures_the_same_and_accepts_the_file(case, tokenizers, tmp_path, monkeypatch):
    def run(command):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True, timeout=120)

    _, folder = tiny_gguf_models.saved(tmp_path / "model", tokenizers, case)
    (tmp_path / "text.txt").write_text(4 * TEXTS["prose"] + 2 * TEXTS["digits"])
    monkeypatch.setenv(FROM_START, "1")
    calibrate(folder, tmp_path / "ours.gguf", text=tmp_path / "text.txt", **SMALL)
    streamq.quantize(folder, tmp_path / "model.gguf", bits=16)
    run(
        "llama-imatrix -m model.gguf -f text.txt -c 32 -b 32 -t 1 --chunks 3 --process-output "
        "-fa off -ctk f32 -ctv f32 -o theirs.gguf"
    )
    ours, theirs = arrays_in(tmp_path / "ours.gguf"), arrays_in(tmp_path / "theirs.gguf")
    theirs = {name: own for name, own in theirs.items() if name.endswith(("in_sum2", "counts"))}
    tied = {"token_embd.weight.in_sum2", "token_embd.weight.counts"}
    assert ours.keys() == theirs.keys() | (tied if case == "granitemoe" else set())
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name].ravel(), expected.ravel(), 2e-3, 1e-5, err_msg=name)

    run("llama-quantize --imatrix ours.gguf model.gguf weighted.gguf Q4_0 1")
    run("llama-quantize model.gguf plain.gguf Q4_0 1")
    weighted, plain = arrays_in(tmp_path / "weighted.gguf"), arrays_in(tmp_path / "plain.gguf")
    assert not np.array_equal(weighted["blk.0.attn_q.weight"], plain["blk.0.attn_q.weight"])


@pytest.mark.parametrize("case", ["nemotron_h", "deepseek_v4", "deepseek", "gemma sharing keys"])
def test_every_matrix_has_an_entry_or_a_warning(case, shared_model, tmp_path):
    if case in recipe_families.FAMILIES:
        folder = recipe_families.tiny(case, tmp_path / "model").folder
    else:
        folder = tiny_moe_models.saved(tmp_path / "model", shared_model, case)[1]
    result = calibrate(folder, tmp_path / "imatrix.gguf", tokens=132)
    slots = ImatrixNames(opened(folder)[0]).weights
    shapes = {s.name: (s.matrices, s.columns) for w, s in slots if w.spec.role != Role.EMBEDDING}
    imatrix = read_imatrix(tmp_path / "imatrix.gguf")
    turned = [f"blk.{layer}.attn_k_b.weight" for layer in range(2)] if case == "deepseek" else []
    assert [name for name, shape in shapes.items() if not imatrix.unseen(name, *shape)] == turned
    assert any("have no entry" in warning for warning in result.warnings) == bool(turned)


def test_the_command_reports_the_experts_that_no_token_reached(shared_model, tmp_path):
    output = tmp_path / "imatrix.gguf"
    command = ["calibrate", str(shared_model), str(output), "--tokens", "4"]
    found = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)["coverage"]
    counts = [arrays_in(output)[f"blk.{n}.ffn_up_exps.weight.counts"].ravel() for n in range(2)]
    assert [own.sum() for own in counts] == [8, 8]
    assert found["unreached"] == {str(n): np.flatnonzero(counts[n] == 0).tolist() for n in range(2)}
    first = output.read_bytes()
    assert f"Reached {found['reached']} of 24 experts" in CliRunner().invoke(main, command).stdout
    assert output.read_bytes() == first
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(("case", "done", "resumed"), [("glm", 1, 1), ("gemma sharing keys", 3, 0)])
def test_it_resumes_by_layer(case, done, resumed, shared_model, tmp_path):
    """Gemma's first layers leave keys for its last, so it must run them again."""
    folder = tiny_moe_models.saved(tmp_path / "model", shared_model, case)[1]
    whole, output = tmp_path / "whole.gguf", tmp_path / "resumed.gguf"
    calibrate(folder, whole, **SMALL)
    interrupt(folder, output, done)
    assert calibrate(folder, output, **SMALL).layers_resumed == resumed
    assert output.read_bytes() == whole.read_bytes()


def test_it_resumes_with_smaller_batches_on_disk(shared_model, tmp_path, monkeypatch):
    whole, output = tmp_path / "whole.gguf", tmp_path / "resumed.gguf"
    calibrate(shared_model, whole, **SMALL)
    interrupt(shared_model, output, 1)
    monkeypatch.setattr(runner, "choose_batching", lambda *_: Batching(2, True, 0))
    assert calibrate(shared_model, output, **SMALL).layers_resumed == 1
    found = arrays_in(output)
    for name, expected in arrays_in(whole).items():
        np.testing.assert_allclose(found[name], expected, 1e-3, 1e-6)


def test_damaged_progress_is_not_trusted(shared_model, tmp_path):
    output = tmp_path / "imatrix.gguf"
    interrupt(shared_model, output, 1)
    (states,) = tmp_path.rglob("states-1")
    data = bytearray(states.read_bytes())
    data[1000] ^= 1
    states.write_bytes(data)
    result = calibrate(shared_model, output, **SMALL)
    assert result.layers_resumed == 0 and any("damaged" in each for each in result.warnings)


def test_progress_on_other_weights_or_tokens_needs_restart(model, tmp_path):
    output = tmp_path / "imatrix.gguf"
    interrupt(model, output, 1)
    with pytest.raises(streamq.InputError, match="--restart"):
        calibrate(model, output, tokens=64, context=32)
    edit_tensors(model, lambda _: None)
    with pytest.raises(streamq.InputError, match="--restart"):
        calibrate(model, output, **SMALL)
    assert calibrate(model, output, **SMALL, restart=True).layers_resumed == 0


def test_it_replaces_only_an_imatrix_outside_the_source(model, tmp_path):
    (tmp_path / "notes.gguf").write_text("precious")
    for output, cause in {
        tmp_path / "notes.gguf": "not an importance matrix",
        model / "imatrix.gguf": "inside the source",
        tmp_path / "imatrix.dat": "ends in .gguf",
    }.items():
        with pytest.raises(streamq.InputError, match=cause):
            calibrate(model, output, **SMALL)
    assert (tmp_path / "notes.gguf").read_text() == "precious"
    assert {path.name for path in tmp_path.iterdir()} == {"model", "notes.gguf"}


def test_a_nan_leaves_no_file(model, tmp_path):
    edit_tensors(
        model, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].fill(np.nan)
    )
    with pytest.raises(streamq.InputError, match="NaN"):
        calibrate(model, tmp_path / "imatrix.gguf", **SMALL)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_the_smallest_cap_that_it_names_is_kept(words, tmp_path):
    """The layer is 384 MiB in float32."""
    folder = generate(tmp_path / "model", layers=1, hidden=512, width=256, num_experts_per_tok=8)
    usage = measure([sys.executable, "-c", UNDER_THE_SMALLEST_CAP, folder, tmp_path, words])
    cap = int((tmp_path / "cap").read_text()) * MiB
    assert cap - 256 * MiB < usage.peak_bytes <= cap
    assert len(read_imatrix(tmp_path / "imatrix.gguf").entries) == 9


def test_random_tokens_need_no_tokenizer(model, tmp_path):
    shutil.move(model / "tokenizer.json", tmp_path)
    assert "tokenizer" in calibrate(model, tmp_path / "imatrix.gguf", **SMALL).warnings[0]


def test_a_source_that_changes_meanwhile_gives_no_file(model, tmp_path):
    def progress(_, done, total):
        if 0 < done < total:
            next(model.glob("*.safetensors")).touch()

    with pytest.raises(streamq.StreamqError, match="changed while it was being read"):
        calibrate(model, tmp_path / "imatrix.gguf", **SMALL, progress=progress)
    assert not (tmp_path / "imatrix.gguf").exists()


def test_an_mlx_source_gives_the_same_values(shared_model, tmp_path):
    folder = tiny_moe_models.saved(tmp_path / "model", shared_model, "deepseek")[1]
    streamq.quantize(folder, tmp_path / "mlx", bits=16)
    for name, source in (("model", folder), ("mlx", tmp_path / "mlx")):
        calibrate(source, tmp_path / f"{name}.gguf", tokens=15, context=15)
    expected, found = arrays_in(tmp_path / "model.gguf"), arrays_in(tmp_path / "mlx.gguf")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3, err_msg=name)
