"""Jobs with --method gptq: their pass, what they gain, what they refuse, and how they resume."""

import json
import platform
import re
import shutil
import sys
from functools import partial

import large_families
import numpy as np
import psutil
import pytest
import recipe_families
import tiny_gguf_models
import tiny_moe_models
from generate_checkpoint import generate
from llama_oracle import error_in_llama_cpp, with_gguf_weights
from oracles import (
    load_in_torch,
    mlx_logits,
    put_decoded_weights,
    relative_error,
    torch,
    torch_logits,
)
from peak_memory import measure
from streamed import opened
from support import commands
from support.cluster import Cluster
from support.files import contents, edit_json, edit_tensors, flip_bit, looks_finished, raw_tensors
from support.plans import plan_of

import streamq
from streamq import notices
from streamq.api.quality import evaluate
from streamq.evaluation.outputs import open_output
from streamq.forward import devices
from streamq.forward.forward_pass import ForwardPass
from streamq.forward.states import States
from streamq.methods.gptq import experts, routing
from streamq.methods.gptq import model as gptq_model
from streamq.sizes import MiB

WORDS = np.random.default_rng(0).integers(3, 24, 6000)  # Few, so that inputs are correlated.
UNDER_THE_SMALLEST_CAP = """
import pathlib, re, sys, streamq
source, text, folder = map(pathlib.Path, sys.argv[1:])
options = {"method": "gptq", "text": text, "tokens": 2048}
import torch
torch.get_float32_matmul_precision = lambda: "medium"  # Factoring then takes more memory.
try:
    streamq.plan(source, memory="300MiB", **options)
except streamq.InputError as refusal:
    cap = re.search("smallest cap .* --memory (.*)MiB", str(refusal))[1]
streamq.quantize(source, folder / "out", memory=f"{cap}MiB", **options)
(folder / "cap").write_text(cap)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq") / "model"
    return generate(folder, layers=3, experts=6, num_experts_per_tok=2)


@pytest.fixture(scope="module")
def dense(source):
    return generate(source.with_name("dense"), "llama", layers=3)


@pytest.fixture(scope="module")
def text(source):
    path = source.with_name("text.txt")
    path.write_text(" ".join(f"w{number}" for number in WORDS))
    return path


@pytest.fixture(scope="module")
def quick(text):
    return {"method": "gptq", "text": text, "tokens": 96, "workers": 1}


@pytest.fixture(scope="module")
def unbroken(source, quick):
    streamq.quantize(source, source.with_name("unbroken"), **quick)
    return source.with_name("unbroken")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return tiny_gguf_models.write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture
def streams(monkeypatch):
    """After each layer: the source's hidden states, and any that have drifted."""
    found = []

    def record(round_layer, context, *arguments):
        result = round_layer(context, *arguments)
        own = [context.states, result] if isinstance(result, States) else [context.states]
        found.append([torch.cat(list(each)).numpy() for each in own])
        return result

    for name in ("round_dense_layer", "round_routed_layer"):
        monkeypatch.setattr(gptq_model, name, partial(record, getattr(gptq_model, name)))
    return found


@pytest.fixture
def serial_products(monkeypatch):
    """BLAS may sum in another order on several threads."""
    set_threads = torch.set_num_threads
    monkeypatch.setattr(torch, "set_num_threads", lambda _: set_threads(1))


def states_of(folder, tokens, layers, output=None):
    model, values = opened(folder)
    forward = ForwardPass(model, tokens)
    states, calls = forward.start(values)
    for layer in forward.layers[:layers]:
        forward.advance(layer, open_output(output, model) if output else values, states, calls)
    return torch.cat(list(states)).numpy()


def check_pass(folder, output, streams, options, tolerance=0.01):
    """Experts' tokens travel in BF16, which can tip a later router's choice for a few."""
    result = streamq.quantize(folder, output, **options)
    assert not [warning for warning in result.warnings if "no feedback" in warning]
    tokens = plan_of(folder, **{k: v for k, v in options.items() if k != "workers"}).rounding.tokens
    found, expected = streams[-1][0], states_of(folder, tokens, len(streams))
    by_token = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.quantile(by_token, 0.9) < tolerance
    assert streamq.verify(output, source=folder).ok and result.relative_error < 0.2


def stop_after(share, source, output, **options):
    def stop(stage, done, total):
        if stage == "gptq" and done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(source, output, progress=stop, **options)
    assert not looks_finished(output)


@pytest.mark.parametrize(
    ("case", "to"),
    [
        ("deepseek", "mlx"),
        ("kimi wrapped", "compressed-tensors"),
        ("gpt-oss oblong", "mlx"),
        ("qwen wrapped, fused", "compressed-tensors"),
        ("gemma moe wrapped", "mlx"),
        ("gemma sharing keys", "mlx"),
    ],
)
def test_the_pass_is_the_models_own(case, to, tokenizers, quick, streams, tmp_path):
    words = tokenizers / ("gemma" if "gemma" in case else "bytes")
    sizes = {"vocab_size": 512} | ({"vocab_size_per_layer_input": 512} if "keys" in case else {})
    folder = tiny_moe_models.saved(tmp_path / "model", words, case, **sizes)[1]
    check_pass(folder, tmp_path / "out", streams, quick | {"to": to, "group_size": 32})


@pytest.mark.parametrize(
    ("family", "form"),
    [("nemotron_h", "published"), ("step3p5", "published"), ("deepseek_v4", "native")],
)
def test_the_pass_of_families_as_published(family, form, quick, streams, tmp_path):
    recipe_families.tiny(family, tmp_path / "model", form)
    options = quick | {"bits": 5, "group_size": 32}
    check_pass(tmp_path / "model", tmp_path / "out", streams, options)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_second_stream_is_that_of_the_output(family, name, tokenizers, streams, tmp_path):
    """GGUF reorders the first's rows, and the second's columns."""
    save = tiny_gguf_models.saved if family == "llama" else large_families.saved
    folder = save(tmp_path / "model", tokenizers, family)[1]
    options = {"method": "gptq", "tokens": 96, "workers": 1}
    options |= {"group_size": 32} if name == "out" else {"recipe": "Q4_0", "pure": True}
    streamq.quantize(folder, tmp_path / name, **options)
    tokens = plan_of(folder, method="gptq", tokens=96).rounding.tokens
    expected = states_of(folder, tokens, len(streams), tmp_path / name)
    assert relative_error(streams[-1][1], expected) < 1e-4
    assert relative_error(streams[-1][0], expected) > 1e-2


@pytest.mark.parametrize("kind", ["source", "dense"])
def test_mlx_computes_nearer_the_source_than_with_the_search(kind, quick, request, tmp_path):
    folder, other = request.getfixturevalue(kind), np.random.default_rng(1).integers(3, 24, (4, 64))
    streamq.quantize(folder, tmp_path / "gptq", bits=3, **quick | {"tokens": 2048})
    streamq.quantize(folder, tmp_path / "search", bits=3, method="search")
    whole = load_in_torch(folder)
    expected = torch_logits(whole, other)
    found = {name: mlx_logits(tmp_path / name, other) for name in ("gptq", "search")}
    errors = {name: relative_error(own, expected) for name, own in found.items()}
    assert errors["gptq"] < 0.85 * errors["search"]
    decoded = torch_logits(put_decoded_weights(whole, tmp_path / "gptq"), other)
    assert relative_error(found["gptq"], decoded) < 0.2 * errors["gptq"]


@pytest.mark.skipif(not shutil.which("llama-results"), reason="needs llama.cpp")
@pytest.mark.parametrize(("case", "recipe"), [("llama", "Q3_K_M"), ("granitemoe", "IQ2_M")])
def test_llama_cpp_computes_what_was_rounded(case, recipe, tokenizers, tmp_path):
    """The built-in text serves, and an IQ type needs no imatrix."""
    model, folder = tiny_gguf_models.saved(tmp_path / "model", tokenizers, case)
    files = [tmp_path / f"{method}.gguf" for method in ("gptq", "search")]
    streamq.quantize(folder, files[0], recipe=recipe, method="gptq", tokens=4096)
    streamq.quantize(folder, files[1], recipe=recipe, method="search")
    ours, searched = (o.scores.kl_divergence for o in evaluate(folder, files, tokens=1024).outputs)
    assert ours < 0.9 * searched
    assert error_in_llama_cpp(files[0], with_gguf_weights(model, files[0])) < 0.1


def test_it_reports_the_tokens_of_each_expert(source, text, tmp_path):
    arguments = "quantize", source, tmp_path / "out", "--method", "gptq", "--text", text
    found = commands.run_json(*arguments, "--tokens", 2)
    tokens = found["coverage"]["tokens"]
    assert [sum(tokens[str(layer)]) for layer in range(3)] == [4, 4, 4]
    idle = sum(own.count(0) for own in tokens.values())
    assert f"{idle} expert(s) got no token" in " ".join(found["warnings"])
    assert found["relative_error"] < 0.15


def test_an_expert_may_take_its_tokens_in_several_runs(
    source, quick, streams, tmp_path, monkeypatch
):
    monkeypatch.setattr(routing, "EXPERT_RUN_BYTES", 1)
    monkeypatch.setattr(gptq_model, "_MOST_SEQUENCES", 1)
    check_pass(source, tmp_path / "out", streams, quick | {"tokens": 1536})


def test_bf16_products_change_little(source, quick, streams, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "multiplies_bf16", lambda _: True)
    monkeypatch.delenv(devices.FLOAT32_PRODUCTS)
    check_pass(source, tmp_path / "out", streams, quick, tolerance=0.1)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.usefixtures("serial_products")
def test_threads_give_the_same_bytes(source, quick, unbroken, tmp_path):
    streamq.quantize(source, tmp_path / "out", **quick | {"workers": 2})
    assert raw_tensors(tmp_path / "out") == raw_tensors(unbroken)


@pytest.mark.usefixtures("serial_products")
def test_a_clusters_workers_run_the_experts(source, quick, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(experts.RoundExpert, "_run", None)  # Not in this process.
    with Cluster(tmp_path) as cluster:
        cluster.add_worker(threads=2)
        streamq.quantize(source, tmp_path / "out", client=cluster.client, **quick | {"workers": 2})
    assert raw_tensors(tmp_path / "out") == raw_tensors(unbroken)


@pytest.mark.parametrize("kind", ["source", "dense"])
def test_it_resumes_after_its_last_whole_layer(kind, quick, streams, request, tmp_path):
    folder = request.getfixturevalue(kind)
    streamq.quantize(folder, tmp_path / "whole", **quick)
    streams.clear()
    stop_after(0.7, folder, tmp_path / "out", **quick)
    assert len(streams) == 2
    assert commands.run_json("status", tmp_path / "out")["layers_done"] == 2
    streamq.quantize(folder, tmp_path / "out", **quick)
    assert len(streams) == 3
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("pattern", ["states/*/*", "progress", "layer-0", "?" * 16])
def test_damaged_work_is_done_again(pattern, source, quick, unbroken, tmp_path):
    stop_after(0.7, source, tmp_path / "out", **quick)
    for file in (files := list(tmp_path.glob(f"out/.streamq-work/*/gptq/{pattern}"))):
        flip_bit(file, 8 * (file.stat().st_size - 2))
    streamq.quantize(source, tmp_path / "out", **quick)
    assert files and contents(tmp_path / "out") == contents(unbroken)


def test_layers_that_share_keys_resume_together(shared_model, quick, tmp_path):
    folder = tiny_moe_models.saved(tmp_path / "model", shared_model, "gemma sharing keys")[1]
    streamq.quantize(folder, tmp_path / "whole", **quick)
    stop_after(0.8, folder, tmp_path / "out", **quick)
    streamq.quantize(folder, tmp_path / "out", **quick)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_another_text_is_another_job(source, quick, tmp_path):
    stop_after(0.5, source, tmp_path / "out", **quick)
    (other := tmp_path / "other.txt").write_text("w5 w9 " * 100)
    with pytest.raises(streamq.InputError, match="the text to calibrate on changed"):
        streamq.quantize(source, tmp_path / "out", **quick | {"text": other})


def test_a_repair_mends_files_but_no_weights(source, unbroken, tmp_path):
    output = shutil.copytree(unbroken, tmp_path / "out")
    (output / "config.json").unlink()
    assert streamq.verify(output, source=source, repair=True).ok
    part = next(p for p in plan_of(source).layout.parts() if p.name.endswith("q_proj.weight"))
    flip_bit(file := output / "model.safetensors", 8 * (file.stat().st_size - part.size // 2))
    with pytest.raises(streamq.StreamqError, match="got error feedback"):
        streamq.verify(output, source=source, repair=True)


def test_a_text_that_is_too_short_is_refused_before_any_work(source, tmp_path):
    (short := tmp_path / "short.txt").write_text("w5 w9 " * 100)
    with pytest.raises(streamq.InputError, match=r"short.txt gives only 200 tokens"):
        streamq.quantize(source, tmp_path / "out", method="gptq", text=short)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 16}, "nothing to round"),
        ({"tokens": 1}, "--tokens 1 is not"),
        ({"replace_non_finite": True}, "takes no --replace-non-finite"),
    ],
)
def test_refusals(options, message, source, quick):
    with pytest.raises(streamq.InputError, match=message):
        streamq.plan(source, **quick | options)


@pytest.mark.parametrize("kind", ["source", "dense"])
def test_values_that_overflow_name_their_layer(kind, quick, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "model")
    edit_tensors(folder, lambda own: own["model.layers.1.input_layernorm.weight"].fill(1e30))
    with pytest.raises(streamq.InputError, match=r"Layer 1 of .* NaN or infinite"):
        streamq.quantize(folder, tmp_path / "out", **quick)


def test_a_tied_head_that_differs_is_refused(dense, quick, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(streamq.InputError, match="tie"):
        streamq.quantize(folder, tmp_path / "out", **quick)


def test_the_plan_gives_time_and_disk(source, quick):
    less, more = (streamq.plan(source, **quick | {"tokens": count}) for count in (512, 4096))
    assert 0 < less.core_seconds < more.core_seconds
    assert more.disk_bytes - less.disk_bytes > 4 * 128 * (4096 - 512)
    assert streamq.plan(source).core_seconds is None


def test_a_recipes_word_alone_does_not_choose_it(source, quick, tmp_path):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True, "actorder": "weight"}}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    (recipe := tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    assert "give --method gptq" in " ".join(streamq.plan(source, recipe=recipe).warnings)
    assert "asks for" not in " ".join(streamq.plan(source, recipe=recipe, **quick).warnings)


def test_plain_safetensors_get_it_for_experts_unless_they_are_fused(source, quick, tmp_path):
    streamq.quantize(source, tmp_path / "out", to="safetensors", **quick)
    plan = plan_of(source, to="safetensors", method="gptq", text=quick["text"], tokens=96)
    assert "model.layers.1.mlp.experts.3.down_proj.weight" in plan.rounding.tuned
    assert streamq.verify(tmp_path / "out", source=source).relative_error < 0.15
    fused, heard = generate(tmp_path / "fused", experts=16, fused=True), []
    with notices.heard_by(heard.append):
        stop_after(-1, fused, tmp_path / "other", to="safetensors", **quick)
    assert "Most weights get no error feedback" in " ".join(heard)


@pytest.mark.parametrize(("kind", "has_head"), [("LlamaForCausalLM", True), ("LlamaModel", False)])
def test_an_embedding_gets_it_only_as_a_head(kind, has_head, text, tmp_path):
    folder = generate(tmp_path / "model", "llama", tie_word_embeddings=True, architectures=[kind])
    tuned = plan_of(folder, method="gptq", text=text, tokens=96).rounding.tuned
    assert ("model.embed_tokens.weight" in tuned) == has_head


@pytest.mark.parametrize("method", ["gptq", "tune"])
def test_a_manifest_as_the_recipe_needs_its_text(method, source, quick, tmp_path):
    own = {"method": method} | ({"iters": 1} if method == "tune" else {})
    streamq.quantize(source, tmp_path / "out", **quick | own)
    with pytest.raises(streamq.InputError, match="other tokens"):
        streamq.plan(source, recipe=tmp_path / "out/streamq-manifest.json")


def test_a_full_gpu_is_explained(source, quick, tmp_path, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(experts.RoundExpert, "_run", overflow)
    with pytest.raises(streamq.StreamqError, match="CUDA_VISIBLE_DEVICES"):
        streamq.quantize(source, tmp_path / "out", **quick)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["experts", "wide"])
def test_the_smallest_cap_that_is_named_is_kept(kind, text, tmp_path):
    sizes = {"experts": 4, "hidden": 2048, "width": 512, "num_experts_per_tok": 2}
    if kind == "wide":
        sizes = {"family": "llama", "hidden": 256, "width": 12288}
    source = generate(tmp_path / "model", layers=1, **sizes)
    command = [sys.executable, "-c", UNDER_THE_SMALLEST_CAP, source, text, tmp_path]
    peak = measure(command, {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}).peak_bytes
    assert peak <= int((tmp_path / "cap").read_text()) * MiB


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="others return it by themselves")
def test_memory_freed_between_small_tensors_is_returned(source, quick, unbroken, tmp_path):
    """Over Granite's 24 layers, such holes took twice the memory that was planned."""
    pairs = [(np.ones(2**16, np.uint8), np.ones(2**11, np.uint8)) for _ in range(4000)]
    pairs = [small for _, small in pairs]
    before = psutil.Process().memory_info().rss
    streamq.quantize(source, tmp_path / "out", **quick)
    assert psutil.Process().memory_info().rss < before - 50 * MiB


def test_a_cap_with_no_room_for_the_gpu_runs_on_the_cpu(source, quick, tmp_path, monkeypatch):
    monkeypatch.setattr(gptq_model, "best_device", partial(torch.device, "cuda"))
    cap = psutil.Process().memory_info().rss + 900 * MiB
    result = streamq.quantize(source, tmp_path / "out", memory=cap, **quick)
    [enough] = re.findall(r"To use the GPU, give --memory (\d+MiB)", " ".join(result.warnings))
    assert "GPU" not in " ".join(streamq.plan(source, memory=enough, **quick).warnings)
