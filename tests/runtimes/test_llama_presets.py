"""Presets and tensor-type files against llama-quantize, and real models in llama.cpp."""

import re
import shutil
import subprocess

import pytest
import recipe_models
from support.gguf_sources import gguf_ready, write_imatrix
from support.plans import plan_of
from support.recipes import published

import streamq
from streamq.recipes.presets.llama_cpp import DESCRIPTIONS, LARGE_ENDS

pytestmark = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_LINE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), .*?(?:\((\w+)\))?$", re.MULTILINE)


def hollow_gguf(source, path):
    """The header of a BF16 conversion, which is all that a dry run reads."""
    [file] = plan_of(source, recipe="BF16").files.weights
    with path.open("wb") as stream:
        stream.write(file.header)
        stream.truncate(file.size)
    return path


def their_types(model, preset, *options):
    command = ["llama-quantize", "--dry-run", *map(str, options), model, preset]
    text = subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stderr
    types = {name: (new or old).upper() for name, old, new in _LINE.findall(text)}
    return types, float(re.search(r"quant size += *([\d.]+) MiB", text)[1])


def our_types(source, **options):
    plan = plan_of(source, **options)
    return {
        t.name: t.dtype if t.codec == "copy" else t.codec.removeprefix("ggml-").upper()
        for t in plan.layout.tensors
    }


def completion(model):
    command = ["llama-completion", "-m", model, "-c", "128", "-n", "12", "--temp", "0"]
    command += ["-no-cnv", "-p", "The capital of France is"]
    return subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL).stdout


def check_every_preset(source, hollow):
    imatrix = hollow.with_name("imatrix.gguf")
    write_imatrix(imatrix, hollow)
    for preset in DESCRIPTIONS:
        needs = preset.startswith(("IQ1", "IQ2", "IQ3_X"))
        ends = ("--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0")
        options = [*("--imatrix", imatrix) * needs, *ends * (preset in LARGE_ENDS)]
        theirs = their_types(hollow, LARGE_ENDS.get(preset, preset), *options)[0]
        ours = our_types(source, recipe=preset, imatrix=imatrix if needs else None)
        assert ours == theirs, preset
    return imatrix


@pytest.mark.slow_except("*SmolLM2*")
@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_a_real_model_gets_llama_quantize_s_types_and_talks_sense(name, tmp_path):
    streamq.quantize(name, tmp_path / "m.gguf", recipe="Q4_K_M")
    assert b"The capital of France is Paris" in completion(tmp_path / "m.gguf")

    hollow = hollow_gguf(name, tmp_path / "hollow.gguf")
    assert our_types(name, recipe="Q4_K_M") == their_types(hollow, "Q4_K_M")[0]
    check_every_preset(hollow, hollow)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"recipe": "IQ2_M"}, {"bpw": 2.6}], ids=str)
def test_granite_talks_sense_below_3_bits_with_no_imatrix(options, tmp_path):
    streamq.quantize(GRANITE, tmp_path / "m.gguf", **options)
    assert b"Paris" in completion(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mixtral", {"layers": 9, "experts": 8}),
        ("llama", {"layers": 80, "num_key_value_heads": 1, "width": 288}),
        ("qwen2", {"layers": 17, "tie_word_embeddings": True}),
    ],
)
def test_other_shapes_and_options(family, sizes, tmp_path):
    source = gguf_ready(tmp_path / "model", family, headers_only=True, **sizes)
    hollow = hollow_gguf(source, tmp_path / "hollow.gguf")
    imatrix = check_every_preset(source, hollow)
    for preset in ("Q4_0", "Q5_0", "IQ4_XS"):
        theirs = their_types(hollow, preset, "--imatrix", imatrix)[0]
        assert our_types(source, recipe=preset, imatrix=imatrix) == theirs
    theirs = their_types(hollow, "Q5_0", "--pure", "--token-embedding-type", "q8_0")[0]
    assert our_types(source, recipe="Q5_0", pure=True, token_embedding_type="q8_0") == theirs


def test_the_published_tensor_types(tmp_path):
    source, path = (
        recipe_models.gemma4_26b_a4b(tmp_path / "m"),
        published("llamacpp-tensor-types.txt"),
    )
    plan = streamq.plan(source, recipe=["Q8_0", path])
    assert plan.fingerprint == streamq.plan(source, recipe=path).fingerprint
    assert plan.unmatched_rules == []
    assert {(group.name, group.count, group.codec) for group in plan.fallbacks} == {
        ("blk.*.ffn_gate_inp.weight", 30, "ggml-f32"),
        ("blk.*.ffn_down_exps.weight", 5, "ggml-q5_1"),
    }
    matrices = sum(group.bytes for group in plan.groups if len(group.shape) > 1)
    assert round(matrices / 2**20) == 13_654  # Norms and scales add 2.7 MiB.

    (tmp_path / "clean.txt").write_text(path.read_text().replace("|", ""))
    hollow = hollow_gguf(source, tmp_path / "hollow.gguf")
    types, mebibytes = their_types(hollow, "Q8_0", "--tensor-type-file", tmp_path / "clean.txt")
    assert our_types(source, recipe=path) | {"rope_freqs.weight": "F32"} == types
    assert mebibytes == pytest.approx(sum(group.bytes for group in plan.groups) / 2**20, abs=0.01)
