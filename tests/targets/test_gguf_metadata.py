"""Names, licences, sampling defaults, the imatrix's keys and overrides in a GGUF header."""

import itertools
import json
import shutil
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace
from support.files import contents, edit_json, flip_bit
from support.gguf_sources import gguf, gguf_ready, write_hollow, write_imatrix
from support.interrupting import interrupt
from support.plans import plan_of, settings_of, without_update

import streamq
from streamq import notices
from streamq.api.planner import plan_again
from streamq.checkpoints.card import Card
from streamq.importance.imatrix import read_imatrix
from streamq.planning.metadata import refreshed
from streamq.planning.settings import CARD, IMATRIX_FILE, OVERRIDES, WITH_METADATA
from streamq.targets.gguf.description import card_keys
from streamq.targets.gguf.model_names import counted_size

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
FAST = {"recipe": "Q8_0", "method": "rtn"}
NAMES = """
Qwen3-30B-A3B Qwen3-235B-A22B-Instruct-2507 Qwen3-Next-80B-A3B-Thinking Qwen2.5-7B-Instruct-1M
Qwen1.5-MoE-A2.7B-Chat Qwen-1_8B-Chat Qwen3-0.6B-FP8 Qwen3-VL-8B-Instruct SmolLM2-135M-Instruct
granite-3.1-1b-a400m-instruct granite-4.0-h-small Meta-Llama-3.1-70B-Instruct Llama-2-7b-chat-hf
Llama-4-Scout-17B-16E-Instruct Mixtral-8x7B-Instruct-v0.1 Mistral-Small-3.2-24B-Instruct-2506
Mistral-Large-Instruct-2411 Devstral-Small-2507 DeepSeek-V3 DeepSeek-V3.2-Exp DeepSeek-R1-0528
DeepSeek-R1-Distill-Qwen-32B gemma-3-27b-it gemma-3n-E4B-it gemma-4-26B-A4B-it gpt-oss-20b gpt2
gpt2-xl GLM-4.5-Air Kimi-K2-Instruct MiniMax-M2.5 Phi-3-mini-128k-instruct bloom-7b1 bloomz-1b7-mt
NVIDIA-Nemotron-3-Super-120B-A12B-BF16 Step-3.5-Flash SOLAR-10.7B-Instruct-v1.0 OLMoE-1B-7B-0924
Llama-3-Instruct-8B-SPPO-Iter3 Nous-Hermes-2-Mixtral-8x7B-DPO Llama-3-8B-q4_k_m-lora 7B 1.5-x-7b-7B
jina-embeddings-v2-base-en snake_case_7b --a--3b- mini-7b small-large 01-ai-6B v2-3-final source
""".split()  # noqa: SIM905
CARDS = [
    "license: apache-2.0\nlicense_link: https://example.org/L\npipeline_tag: text-generation\n"
    "base_model:\n- Qwen/Qwen3-30B-A3B-Base\nlibrary_name: transformers",
    "license: other\nlicense_name: mine\nlanguage:\n- en\n- no\ntags: [a, b]\n"
    "datasets: [teknium/OpenHermes-2.5, wikitext, 'https://example.org/d']",
    "license: [mit, cc0-1.0]\nlanguage: en\nlanguages: [de]\ntags: merge\nbase_model:\n"
    "- https://huggingface.co/mistralai/Mistral-7B-v0.1\n- gpt2\n- a plain sentence\n"
    "- {name: N, organization: O, url: U, other: X}",
    "model_name: Its Own\nmodel_creator: Someone\nmodel_type: mistral\nversion: v3\nurl: U\n"
    "description: '{{ 1 }} %s <b> \\n \"'\nmodel_size_label: 9B\nfinetune: f\ndoi: D",
]

METADATA_KEYS = {WITH_METADATA, CARD, IMATRIX_FILE, OVERRIDES}  # Of a job's identity.


def keys_in(file, *prefixes):
    fields = gguf.GGUFReader(file).fields.items()
    return {key: (f.types, f.contents()) for key, f in fields if key.startswith(prefixes)}


def value_in(file, key):
    return keys_in(file, key)[key][1]


def converted(folder, tensors):
    """The converter's steps, with the gguf package's own code."""
    writer = gguf.GGUFWriter(None, "llama")
    for name, shape in tensors:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 0)
    counts = writer.get_total_parameter_count()
    metadata = gguf.Metadata.load(None, folder, None, counts[0])
    metadata.size_label = metadata.size_label or gguf.size_label(*counts)
    metadata.set_gguf_meta_model(writer)
    return writer


def saved(writer, file):
    writer.tensors = [{}]
    writer.write_header_to_file(file)
    writer.write_kv_data_to_file()
    writer.close()
    return file


@pytest.fixture
def source(tmp_path):
    folder = gguf_ready(tmp_path / "Tiny-MoE-2M-Instruct-v0.2", layers=1)
    (folder / "README.md").write_text(f"---\n{CARDS[0]}\n---\n")
    return folder


@pytest.fixture
def imatrix(source, tmp_path):
    streamq.quantize(source, plain := tmp_path / "plain/m.gguf", recipe="F32")
    write_imatrix(tmp_path / "first.imatrix.gguf", plain)
    return tmp_path / "first.imatrix.gguf"


@pytest.mark.parametrize("weights", [135_000_000, 1_300_000_000, 7_200_000_000, 30 * 10**9, 10**12])
def test_names_are_read_as_the_converter_reads_them(weights, tmp_path):
    for name in [*NAMES, "two words 7B"]:
        tensors = [("w", (weights,))]
        [theirs] = converted(tmp_path / name, tensors).kv_data
        del theirs["general.architecture"]
        ours = card_keys(Card(name), tensors)
        assert {k: v.value for k, v in ours.items()} == {k: v.value for k, v in theirs.items()}


def test_sizes_are_counted_as_the_converter_counts_them(tmp_path):
    sizes = [1, 499, 950, 9_499, 9_500, 99_999, 10**6, 10**6 + 1, 1_250_000, 10**9, 27 * 10**11]
    stacks = [[], [("up_exps.weight", (32, 512, 1024)), ("up_exps.bias", (32, 512))]]
    for size, stack in itertools.product(sizes, stacks):
        [theirs] = converted(tmp_path / "m", tensors := [("w", (size,)), *stack]).kv_data
        assert counted_size(tensors) == theirs["general.size_label"].value


@pytest.mark.parametrize(
    ("card", "saved_as"),
    list(zip(CARDS, ["/a/b/c", "an-owner/Base-3M-v1", "./run", ""], strict=True)),
    ids=range(4),
)
def test_the_header_is_the_converter_s(card, saved_as, source, tmp_path):
    (source / "README.md").write_text(f"---\n{card}\n---\n")
    edit_json(source / "config.json", lambda own: saved_as and own.update(_name_or_path=saved_as))
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": None, "penalty_last_n": -1}
    sampling |= {"penalty_repeat": 1.1, "sequence": "top_k;temp", "mirostat": 2, "do_sample": True}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    streamq.quantize(source, output := tmp_path / "m.gguf", **FAST)
    tensors = [(t.name, t.shape[::-1].tolist()) for t in gguf.GGUFReader(output).tensors]
    theirs = keys_in(saved(converted(source, tensors), tmp_path / "theirs.gguf"), "general.")
    ours = keys_in(output, "general.")
    assert ours.pop("general.type")[1] == "model"
    del ours["general.file_type"], ours["general.quantization_version"]
    del ours["general.architecture"], theirs["general.architecture"]
    assert ours == theirs
    assert str(tmp_path).encode() not in output.read_bytes()


def test_sampling_defaults_that_do_not_fit_are_warned_of(source, tmp_path):
    sampling = {"repetition_penalty": 1.5, "top_k": 2**31, "temperature": "hot", "top_p": True}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    result = streamq.quantize(source, output := tmp_path / "m.gguf", **FAST)
    assert [*keys_in(output, "general.sampling")] == ["general.sampling.penalty_repeat"]
    assert sum("that GGUF cannot hold" in warning for warning in result.warnings) == 3


def assert_loads(file):
    command = [
        "llama-completion",
        "-m",
        file,
        "-p",
        "a",
        "-n",
        "1",
        "-t",
        "1",
        "-c",
        "64",
        "-no-cnv",
    ]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    assert done.returncode == 0, done.stderr[-1500:]


@needs_llama_cpp
def test_the_imatrix_and_overrides_are_llama_quantize_s(imatrix, source, tmp_path):
    entries = ["a.n=int:7", "a.x=float:-2.5e3", "a.is=bool:false", "general.name=str:é = a:b"]
    entries += ["a.n=int:4294967295", "qwen3moe.context_length=int:128"]
    flags = [word for entry in entries for word in ("--override-kv", entry)]
    files = [tmp_path / "plain/m.gguf", theirs := tmp_path / "theirs.gguf"]
    command = ["llama-quantize", *flags, "--imatrix", imatrix.name, *files, "Q8_0", "1"]
    subprocess.run(command, check=True, capture_output=True, cwd=imatrix.parent)
    prefixes = "a.", "general.", "quantize.", "qwen3moe."
    expected = keys_in(theirs, *prefixes)
    assert len(keys_in(theirs, "quantize.imatrix.")) == 4
    for number, own in enumerate((source, files[0])):
        ours = tmp_path / f"{number}/m.gguf"
        streamq.quantize(own, ours, imatrix=imatrix, override_kv=entries, **FAST)
        assert keys_in(ours, *prefixes) == expected
        assert_loads(ours)


@needs_llama_cpp
def test_llama_cpp_loads_odd_names_and_retyped_keys(source, tmp_path):
    source = source.rename(tmp_path / "Delphi3-%s\udcff{x}")
    entries = ["qwen3moe.rope.freq_base=int:5000", "qwen3moe.context_length=float:128"]
    entries += ["general.sampling.penalty_last_n=int:-1", f"general.description=str:{'é' * 999}"]
    streamq.quantize(source, output := tmp_path / "m.gguf", override_kv=entries, **FAST)
    assert value_in(output, "general.name") == "Delphi 3 %S\ufffd{X}"
    assert value_in(output, "qwen3moe.rope.freq_base") == 5000
    assert value_in(output, "general.sampling.penalty_last_n") == -1
    assert_loads(output)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        *((e, "not KEY=TYPE:VALUE") for e in ("a", "a=1", "=int:1", "a=u8:1", "a b=int:1", 7)),
        *((e, "is no ") for e in ("a=int:1.5", "a=int:", "a=float:nan", "a=bool:1", "a=str:\0")),
        *((e, "stored as U32") for e in ("a=int:-1", "a=int:4294967296")),
        *((e, "stored as F32") for e in ("a=float:1e39", "a=float:1e999")),
        ("qwen3moe.block_count=float:1.5", "stored as U32"),
        ("qwen3moe.block_count=str:1", "stored as U32"),
        ("general.name=int:1", "stored as STRING"),
        ("general.name=str:My Phi-3", "Phi-3, and fail"),
        ("general.languages=str:en", "an array"),
        *(
            (f"{key}=int:64", "unless streamq sets")
            for key in ("general.alignment", "general.architecture", "split.no", "streamq.settings")
        ),
    ],
)
def test_a_bad_override_is_refused_before_any_work(entry, cause, source, tmp_path):
    with pytest.raises(streamq.InputError, match=f"--override-kv .*{cause}"):
        streamq.quantize(source, tmp_path / "out", override_kv=[entry])
    assert not (tmp_path / "out").exists()


def test_overrides_imply_gguf():
    assert settings_of(override_kv="a=int:1").to == "gguf"
    with pytest.raises(streamq.InputError, match="--override-kv is for --to gguf"):
        settings_of(override_kv="a=int:1", to="mlx")


def test_a_job_goes_on_when_its_inputs_are_renamed(imatrix, source, small_pieces, tmp_path):
    options = {**FAST, "override_kv": "a=int:1", "imatrix": imatrix}
    whole, broken = tmp_path / "whole/m.gguf", tmp_path / "broken/m.gguf"
    streamq.quantize(source, whole, **options)
    done, good = interrupt(source, broken, **options), contents(whole.parent)
    source = source.rename(tmp_path / "another-name")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    edit_json(source / "config.json", lambda config: config.update(_name_or_path="a/b"))
    options["imatrix"] = imatrix = imatrix.rename(tmp_path / "second.gguf")

    assert streamq.quantize(source, broken, **options).pieces_resumed == done > 0
    assert contents(broken.parent) == good
    assert streamq.quantize(source, whole, **options).already_finished
    flip_bit(whole, 8 * whole.read_bytes().index(b"apache"))
    assert streamq.verify(whole, source=source, imatrix=imatrix, repair=True).repaired
    assert contents(whole.parent) == good
    (tmp_path / "whole/m.gguf.streamq-manifest.json").unlink()
    assert streamq.verify(whole, source=source, imatrix=imatrix, repair=True).repaired
    assert contents(whole.parent) == good
    with pytest.raises(streamq.InputError, match="--override-kv was a=int:1, and is now a=int:2"):
        streamq.quantize(source, whole, **options | {"override_kv": "a=int:2"})


def test_a_manifest_repeats_its_overrides_but_not_its_card(source, tmp_path):
    streamq.quantize(source, first := tmp_path / "m.gguf", override_kv="a=int:1", **FAST)
    other, manifest = gguf_ready(tmp_path / "Other", layers=1), f"{first}.streamq-manifest.json"
    settings = plan_of(other, recipe=manifest, override_kv="b=int:2").settings
    assert (settings.card, settings.overrides) == (Card("Other"), ("a=int:1", "b=int:2"))


def test_an_older_job_gets_a_fresh_run_s_header_when_refreshed(imatrix, source, monkeypatch):
    options = {**FAST, "imatrix": imatrix}
    with monkeypatch.context() as patch, notices.heard_by((told := []).append):
        without_update(patch, WITH_METADATA)
        older = plan_of(source, **options)
    assert "wrote no name" in told[0]
    assert b"general.name" not in older.files.weights[0].header
    assert b"quantize.imatrix" not in older.files.weights[0].header
    options["override_kv"] = "a=int:1"
    fresh, checkpoint = plan_of(source, **options), older.model.checkpoint
    for stored in (older.settings, replace(fresh.settings, card=Card("x"), overrides=())):
        settings = refreshed(stored, settings_of(**options), checkpoint)
        again = plan_again(checkpoint, settings, None, read_imatrix(imatrix))
        assert (again.files.weights, again.fingerprint) == (fresh.files.weights, fresh.fingerprint)
    changed = {key for key, _ in fresh.identity.items() ^ older.identity.items()}
    assert {key for key in changed if not key.startswith("the output's")} == METADATA_KEYS


def test_other_targets_and_gguf_sources_get_no_card(imatrix, source, tmp_path):
    hollow = write_hollow(source / "m.gguf", "llama", {"w.weight": ("BF16", (4, 256))})
    for plan in (plan_of(hollow), plan_of(source, to="mlx", imatrix=imatrix)):
        assert not METADATA_KEYS & plan.identity.keys()
        assert "card" not in plan.settings.as_note()


def test_a_budget_counts_the_header(source, tmp_path):
    (source / "README.md").write_text(f"---\ndescription: {'x' * 30_000}\n---\n")
    size = streamq.plan(source, recipe="Q5_0").output_bytes
    streamq.quantize(source, tmp_path / "out/m.gguf", size=size, method="rtn")
    assert len(value_in(tmp_path / "out/m.gguf", "general.description")) == 30_000
    assert (tmp_path / "out/m.gguf").stat().st_size <= size
