"""A release's scores, and its outputs that ran the model."""

import pytest
from support.files import contents
from support.releases import change_weight, fix_template, hub_contents, to_release
from support.writable_hub import USER, writable_hub

import streamq

pytest.importorskip("transformers")

MAKE, TOKENS = "Q8_0,Q2_K,mlx-4", 256


@pytest.fixture
def source(tmp_path):
    return to_release(tmp_path)


def release(source, out, make=MAKE, **options):
    stages = []
    result = streamq.release(
        source,
        out,
        make=make,
        progress=lambda stage, done, _: stages.extend([stage] * (not done)),
        **{"eval_tokens": TOKENS} | options,
    )
    return result, [stage for stage in stages if stage.startswith(("source", "scoring"))]


def scores_of(result):
    return {found.label: (found.kl_divergence, found.top1_agreement) for found in result.outputs}


def test_all_outputs_are_scored_against_one_pass_as_eval_scores_them(source, tmp_path):
    result, passes = release(source, out := tmp_path / "out")
    assert passes == ["source", "scoring Q8_0", "scoring Q2_K", "scoring MLX-4bit"]
    evaluation = streamq.evaluate(source, [out / o.path for o in result.outputs], tokens=TOKENS)
    assert [*scores_of(result).values()] == [
        (found.scores.kl_divergence, found.scores.top1_agreement) for found in evaluation.outputs
    ]
    assert scores_of(result)["Q8_0"][0] < scores_of(result)["Q2_K"][0]
    card = (out / "Tiny-MoE-GGUF/README.md").read_text()
    assert "quality.svg" in card and (out / "Tiny-MoE-GGUF/quality.svg").exists()

    assert release(source, out)[1] == []
    assert release(source, out, "W4A16")[1] == ["source", "scoring W4A16"]
    assert len(release(source, out, eval_tokens=2 * TOKENS)[1]) == 5  # Or they would not compare.
    fix_template(source)
    result, passes = release(source, out, update=True, eval_tokens=2 * TOKENS)
    assert not passes and all(divergence for divergence, _ in scores_of(result).values())
    change_weight(source)
    result, _ = release(source, out, update=True, no_eval=True, eval_tokens=None)
    assert {*scores_of(result).values()} == {(None, None)} and not list(out.rglob("*.svg"))


def test_a_run_that_stops_while_scoring_keeps_its_scores(source, tmp_path):
    def stop(stage, *_):
        if stage == "scoring MLX-4bit":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamq.release(source, tmp_path / "out", make=MAKE, eval_tokens=TOKENS, progress=stop)
    assert release(source, tmp_path / "out")[1] == ["source", "scoring MLX-4bit"]
    release(source, tmp_path / "whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_outputs_that_have_left_the_disk_are_scored_from_the_hub(source, tmp_path):
    with writable_hub(tmp_path / "hub") as hub:
        result, _ = release(source, tmp_path / "out", upload=USER, disk="5MB", shard_size="400KB")
        assert "Tiny-MoE-GGUF/quality.svg" in hub_contents(hub)
    local, _ = release(source, tmp_path / "local", shard_size="400KB")
    assert scores_of(result) == scores_of(local)


def test_a_text_that_cannot_be_used_is_refused_before_any_work(source, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    for text in (empty, tmp_path / "missing.txt"):
        with pytest.raises(streamq.InputError, match=text.name):
            release(source, tmp_path / "out", eval_text=text)
    assert not (tmp_path / "out").exists()


def test_a_cap_too_small_to_score_leaves_a_release_that_says_so(source, tmp_path, monkeypatch):
    monkeypatch.setattr("streamq.forward.memory._LIBRARIES", 2**50)
    result, _ = release(source, tmp_path / "out", "mlx-4")
    assert any("were not scored" in each and "--memory" in each for each in result.warnings)
    assert "could not run this model" in (tmp_path / "out/README.md").read_text()


def test_error_feedback_goes_alone_and_a_template_fix_keeps_its_codes(source, tmp_path):
    out, options = tmp_path / "out", {"no_eval": True, "eval_tokens": None}
    feedback = {"method": "gptq", "tokens": 512}
    result, _ = release(source, out, "Q4_K_M,FP8", **options, **feedback)
    assert "The source is read 2 times" in result.notes[-1]
    streamq.quantize(source, tmp_path / "own", recipe="FP8", **feedback)
    weights = (out / "Tiny-MoE-FP8/model.safetensors").read_bytes()
    assert weights == (tmp_path / "own/model.safetensors").read_bytes()

    fix_template(source)
    result, _ = release(source, out, "Q4_K_M,FP8", update=True, **options, **feedback)
    assert {(o.state, o.pieces - o.pieces_resumed) for o in result.outputs} == {("updated", 0)}
    assert weights == (out / "Tiny-MoE-FP8/model.safetensors").read_bytes()

    change_weight(source)
    with pytest.raises(streamq.InputError, match="Add it to --make"):
        release(source, out, "FP8", update=True, **options, **feedback)
    result, _ = release(source, out, "Q4_K_M,FP8", update=True, **options, **feedback)
    assert {o.pieces_resumed for o in result.outputs} == {0}
    streamq.quantize(source, tmp_path / "fresh", recipe="FP8", **feedback)
    assert contents(tmp_path / "fresh").items() <= contents(out / "Tiny-MoE-FP8").items()
