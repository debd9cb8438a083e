"""AutoRound checkpoints, in transformers with auto-round installed."""

import types

import pytest

pytest.importorskip("auto_round")

import transformers
from compressed_oracle import auto_round_logits, block_of, decoded, distance, logits, tiny
from support.recipes import codecs_of, published, recipe_file

import streamq

ALL_ROUTED = {"num_experts_per_tok": 4, "num_local_experts": 4}
MOE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
MX = {"bits": 8, "act_bits": 8, "data_type": "mx_fp", "group_size": 32, "sym": True}


def test_outputs_run(tmp_path):
    moe = tiny(tmp_path / "moe", "qwen3_moe", **MOE)
    exact = [
        (moe, {"rule": ["experts=MXFP4", "layers.0.mlp.experts=copy", "lm_head=MXFP8"]}),
        (tiny(tmp_path / "llama", "llama", tie_word_embeddings=True), {"recipe": "MXFP4"}),
    ]
    # Their experts get other names or shapes, which transformers alone would not load.
    near = [
        (tiny(tmp_path / name, name, intermediate_size=128, **ALL_ROUTED), {})
        for name in ("mixtral", "granitemoe", "gpt_oss")
    ]
    jobs = [*exact, *near, (moe, {"recipe": "MXFP8A16"})]
    outputs = [tmp_path / f"out-{number}" for number in range(len(jobs))]
    results = [
        streamq.quantize(source, output, to="auto-round", **options)
        for (source, options), output in zip(jobs, outputs, strict=True)
    ]
    *found, failure = auto_round_logits(outputs)
    for number, pair in enumerate(found):
        assert not isinstance(pair, str), pair
        assert not results[number].warnings
        is_exact = number < len(exact)
        expected = logits(decoded(outputs[number]) if is_exact else jobs[number][0])
        assert distance(pair[1], expected) < (0.02 if is_exact else 0.2), number
        assert 0 < distance(pair[0], pair[1]) < 0.4
    assert "No compatible backend" in failure
    assert "auto-round 0.16.1 has no backend" in results[-1].warnings[0]


def test_the_published_recipe_runs_on_a_tiny_moe(tmp_path):
    recipe, output = published("autoround-mx.txt"), tmp_path / "out"
    source = tiny(tmp_path / "moe", "qwen3_moe", **MOE)
    result = streamq.quantize(source, output, recipe=recipe, method="rtn")
    assert block_of(output)["iters"] == 0
    assert any("iters: 0" in note for note in result.notes)
    ((as_loaded, weights_only),) = auto_round_logits([output])
    expected = logits(decoded(output))
    assert distance(weights_only, expected) < 0.02
    assert distance(as_loaded, expected) < 0.2


@pytest.mark.parametrize(
    "extra",
    [
        {"down_proj": 4, r"layers\.1\.": 16, "model.layers.1.self_attn.o_proj": 4},
        {r"layers\.1\.": 16, "down_proj": 4, "lm_head": 4},
        {"model.layers.1.mlp": 4, "model.layers.1.mlp.d": 16, "model.layers.10.self_attn": 16},
        {"model.layers.0.mlp.down_proj": None, "mlp": 4, "layers.2.mlp": 16, "o_proj": None},
        {"o_proj|lm_head": 4, "layers.3.mlp.down": 4},
    ],
)
def test_precedence_is_auto_rounds(extra, tmp_path):
    from auto_round.inference.convert_model import get_layer_config

    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 11}
    source = tiny(tmp_path / "source", "llama", **sizes)
    entries = {key: {"bits": n, "act_bits": n} if n else {} for key, n in extra.items()}
    blocks = {"block_name_to_quantize": "model.layers.0,model.layers.1"}
    config = MX | blocks | {"quant_method": "auto-round", "extra_config": entries}
    ours = codecs_of(source, recipe=recipe_file(tmp_path, config))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    theirs = get_layer_config(model, types.SimpleNamespace(**config))
    assert {name: codec for name, codec in ours.items() if codec != "copy"} == {
        name: f"ar-mxfp{scheme.bits}-a{scheme.act_bits}"
        for name, scheme in theirs.items()
        if name in ours and scheme.bits < 16
    }
