"""`streamq eval` against the same figures from whole models' logits."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from generate_checkpoint import generate
from oracles import load_in_torch, put_decoded_weights, torch, torch_logits
from support.files import edit_json, edit_tensors

import streamq
from streamq.api.quality import evaluate, quality_of, reference_pass
from streamq.cli.main import main
from streamq.evaluation import scoring as evaluation
from streamq.forward import ends
from streamq.forward import forward_pass as runner
from streamq.forward.memory import Batching

TOKENS = np.random.default_rng(0).integers(1, 256, (5, 24))
SIZES = {"tokens": TOKENS.size, "context": 24}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(f"w{token}" for token in TOKENS.ravel()))
    return path


@pytest.mark.parametrize("budget", [Batching(5, False, 2**30), Batching(2, True, 0)])
def test_the_figures_are_those_of_whole_models(budget, shared_model, reference, text, monkeypatch):
    monkeypatch.setattr(runner, "choose_batching", lambda *_: budget)
    monkeypatch.setattr(ends, "HEAD_ROWS", 100)
    monkeypatch.setattr(evaluation, "_TILE_TOKENS", 32)
    result = evaluate(shared_model, [reference, shared_model], text=text, **SIZES)

    def log_chances(model):
        return torch.tensor(torch_logits(model, TOKENS)).double().log_softmax(-1).numpy()

    def perplexity(logs):
        return np.exp(-np.take_along_axis(logs[:, :-1], TOKENS[:, 1:, None], -1).mean())

    whole = load_in_torch(shared_model)
    p = log_chances(whole)
    q = log_chances(put_decoded_weights(whole, reference))
    by_sequence = (np.exp(p) * (p - q)).sum(-1).mean(-1)
    quantized, same = (found.scores for found in result.outputs)
    assert quantized.kl_by_sequence == pytest.approx(by_sequence, rel=1e-3)
    assert quantized.kl_divergence == pytest.approx(by_sequence.mean(), rel=1e-3)
    assert quantized.kl_standard_error == pytest.approx(by_sequence.std(ddof=1) / 5**0.5, rel=1e-2)
    assert quantized.top1_agreement == (p.argmax(-1) == q.argmax(-1)).mean() < 1
    assert quantized.perplexity == pytest.approx(perplexity(q), rel=1e-4)
    assert result.source_perplexity == pytest.approx(perplexity(p), rel=1e-4)
    assert (same.kl_divergence, same.top1_agreement) == (0, 1)
    assert [round(found.bits_per_weight) for found in result.outputs] == [5, 16]


def test_a_kept_pass_scores_outputs_and_plain_values(shared_model, reference, text):
    kept = reference_pass(shared_model, text=text, **SIZES)
    assert quality_of(kept, reference) == quality_of(kept, reference)
    assert kept.score(lambda *place: 1.05 * kept.values(*place)).kl_divergence > 1e-4
    assert kept.score(lambda *place: np.nan * kept.values(*place)) is None


def test_the_command(shared_model, reference, text):
    command = ["eval", str(shared_model), str(reference), "--text", str(text)]
    found = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    scores = found["outputs"][0]["scores"]
    assert (found["sequences"], found["tokens"], scores["kl_standard_error"]) == (1, 120, None)
    assert "only 120 of the 8,192 tokens" in found["warnings"][0]
    assert f"{scores['kl_divergence']:.5f}" in CliRunner().invoke(main, command).stdout


def test_bad_input_is_refused(model, reference, text, tmp_path):
    def refused(cause, source=model, **options):
        with pytest.raises(streamq.InputError, match=cause):
            evaluate(source, [reference], **{"text": text} | options)

    (tmp_path / "empty").write_text("")
    (tmp_path / "binary").write_bytes(b"\xff\xfe\xfa")
    refused("no such file", text=tmp_path / "absent")
    refused("holds no text", text=tmp_path / "empty")
    refused("not UTF-8", text=tmp_path / "binary")
    refused("directory", text=tmp_path)
    refused("--tokens 0", tokens=0)
    refused("does not hold the weights", generate(tmp_path / "other", "llama"))
    (model / "tokenizer.json").write_text("{}")
    refused("does not load")
    (model / "tokenizer.json").unlink()
    refused("has no tokenizer")


def test_a_head_in_gptq_s_layout_counts_whole_against_the_cap(text, tmp_path, monkeypatch):
    rows, columns = 8192, 64
    source = generate(tmp_path / "source", "llama", hidden=columns, vocabulary=rows, layers=1)
    output = shutil.copytree(source, tmp_path / "out")
    packed = {
        "lm_head.qweight": np.zeros((columns // 4, rows), np.int32),
        "lm_head.scales": np.zeros((1, rows), np.float16),
        "lm_head.qzeros": np.zeros((1, rows // 4), np.int32),
    }
    edit_tensors(output, lambda tensors: (tensors.pop("lm_head.weight"), tensors.update(packed)))
    block = {"quant_method": "auto-round", "bits": 8, "group_size": columns}
    edit_json(output / "config.json", lambda config: config.update(quantization_config=block))
    reserved, choose = [], runner.choose_batching
    monkeypatch.setattr(runner, "choose_batching", lambda *a: reserved.append(a[1]) or choose(*a))
    for each in (source, output):
        evaluate(source, [each], text=text, **SIZES)
    assert reserved[1] - reserved[0] >= sum(part.nbytes for part in packed.values())


def test_a_token_beyond_the_embedding_is_refused(shared_model, text, tmp_path):
    folder = generate(tmp_path / "model", "llama", vocabulary=64)
    shutil.copy(shared_model / "tokenizer.json", folder)
    with pytest.raises(streamq.InputError, match="embedding of 64 rows"):
        reference_pass(folder, text=text)
