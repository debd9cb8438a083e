"""llama-quantize's options. runtimes/ holds the presets against the program itself."""

import pytest
from support import quantized_sources
from support.gguf_sources import gguf_ready
from support.recipes import codecs_of, recipe_file

import streamq
from streamq import api

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_ready(tmp_path_factory.mktemp("gguf") / "model", layers=13, headers_only=True)


def types_of(source, *names, **options):
    codecs = codecs_of(source, **options)
    return [codecs[name].removeprefix("ggml-").upper() for name in names]


def test_tensor_types_match_as_in_llama_quantize(source, tmp_path):
    path = recipe_file(
        tmp_path,
        "# Mine.\nBLK.1.attn_[[:alpha:]]=q5_k blk.1=Q4_0 # Kept.\n\n```\nffn_(up|gate)=IQ4_XS\n",
    )
    names = "blk.1.attn_q", "blk.12.attn_q", "blk.2.ffn_up_exps", "blk.2.attn_q", "blk.1.ffn_norm"
    for options in ({"recipe": path}, {"tensor_type_file": path}):
        assert types_of(source, *names, **options) == ["Q5_K", "Q4_0", "IQ4_XS", "Q8_0", "F32"]
    options = {
        "recipe": "Q2_K",
        "tensor_type_file": path,
        "tensor_type": ["attn_q=Q6_K", "attn=Q4_1"],
    }
    assert types_of(source, *names, **options) == ["Q6_K", "Q6_K", "IQ4_XS", "Q6_K", "F32"]
    assert types_of(source, *names[:2], recipe=[path, "Q2_K"]) == ["Q2_K", "Q2_K"]


def test_output_and_embedding_types(source, tmp_path):
    options = {"tensor_type": "weight=Q4_0", "output_tensor_type": "q5_0"}
    assert types_of(source, "output", "token_embd", **options) == ["Q5_0", "Q4_0"]
    tied = gguf_ready(tmp_path / "tied", tie_word_embeddings=True, headers_only=True)
    assert types_of(tied, "token_embd", output_tensor_type="q5_0") == ["Q5_0"]
    assert types_of(tied, "token_embd", output_tensor_type="q5_0", token_embedding_type="f16") == [
        "F16"
    ]


def test_bits_rules_and_printed_recipes(source, tmp_path):
    names = "blk.5.attn_q", "blk.5.attn_k", "blk.5.ffn_gate_inp"
    assert types_of(source, *names, to="gguf", bits=16) == ["COPY", "COPY", "F32"]
    options = {"to": "gguf", "bits": 5, "rule": ["q_proj=mxfp4"]}
    assert types_of(source, *names, **options) == ["MXFP4", "Q5_K", "F32"]
    text = api.recipe(source, revision=None, strict=True, **options).toml
    assert codecs_of(source, recipe=recipe_file(tmp_path, text)) == codecs_of(source, **options)


def test_mxfp4_is_kept_unless_the_preset_is_smaller_or_unquantized(tmp_path):
    source = gguf_ready(tmp_path / "model", layers=1)
    quantized_sources.requantized(source, quantized_sources.deepseek_v4)
    kept = {"Q8_0": "MXFP4", "Q4_K_M": "MXFP4", "Q2_K": "Q2_K", "F32": "F32"}
    for preset, expected in kept.items():
        assert types_of(source, "blk.0.ffn_up_exps", recipe=preset) == [expected]
    streamq.quantize(source, tmp_path / "m.gguf")
    assert streamq.verify(tmp_path / "m.gguf", source=source).ok
    expert = streamq.open(source)["model.layers.0.mlp.experts.2.up_proj.weight"]
    assert (streamq.open(tmp_path / "m.gguf")["blk.0.ffn_up_exps.weight"][2] == expert).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_type": "attn_v"}, "is not REGEX=TYPE"),
        ({"tensor_type": "attn_(=Q8_0"}, "is not a regular expression"),
        ({"tensor_type": "[[:upper:]]=Q8_0"}, "does not read .:upper:."),
        ({"tensor_type": "attn_v=TQ2_0"}, "not a type that streamq writes"),
        ({"tensor_type": "attn_w{2}=Q8_0"}, "matches no tensor.*\n.*nearest"),
        ({"to": "gguf", "group_size": 32}, "Leave out --group-size"),
        ({"to": "gguf", "recipe": "mixed_3_6"}, "cannot hold affine"),
        ({"to": "gguf", "emit": "axquant"}, "no word for ggml"),
        ({"to": "mlx", "recipe": "Q4_K_M"}, "preset for GGUF"),
        ({"to": "mlx", "rule": "q_proj=Q8_0"}, "cannot hold ggml-q8_0"),
        ({"to": "mlx", "pure": True}, "--pure is for --to gguf"),
    ],
)
def test_bad_options(options, cause, source):
    with pytest.raises(streamq.InputError, match=cause):
        streamq.plan(source, **options)


def test_a_shadowed_tensor_type_is_reported(source):
    [warning] = streamq.plan(source, tensor_type=["ffn_.*_exps=q5_k", "down_exps=q8_0"]).warnings
    assert "down_exps decides nothing" in warning


def test_parsing_a_large_tokenizer_counts_against_the_cap(tmp_path):
    source = gguf_ready(tmp_path / "model", dtype="F32", headers_only=True)
    before = streamq.plan(source, to="gguf", bits=16, workers=1).memory_bytes
    with (source / "tokenizer.json").open("a") as file:
        file.write(" " * 2**23)
    assert streamq.plan(source, to="gguf", bits=16, workers=1).memory_bytes > before + 5 * 2**23
