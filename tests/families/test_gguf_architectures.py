"""What a config becomes in GGUF, and what is refused, from headers alone."""

import math
from collections import Counter

import numpy as np
import pytest
from generate_checkpoint import family_tensors, write_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from recipe_models import gemma4_26b_a4b
from support.files import edit_json
from support.tokenizer_keys import metadata_of

from streamq import InputError
from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.codecs.copy import COPY
from streamq.containers.safetensors_file import StoredTensor
from streamq.families.recognition import recognize
from streamq.models.family import WeightSpec
from streamq.models.roles import Role
from streamq.models.weights import TargetTensor, Weight
from streamq.planning import pieces
from streamq.targets.gguf.conversion import convert

pytestmark = pytest.mark.quick

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 8192,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 12, "norm_topk_prob": True},
    "mixtral": {},
    "granitemoe": {},
    "deepseek_v3": {"n_routed_experts": 16},
    "gemma4": {
        "enable_moe_block": True,
        "num_experts": 12,
        "top_k_experts": 2,
        "vocab_size_per_layer_input": 64,
    },
    "gpt_oss": {"num_local_experts": 12, "rope_scaling": {"rope_type": "default"}},
}
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}
WINDOW = {"sliding_window": 16, "use_sliding_window": True}
SLIDING, FULL = "sliding_attention", "full_attention"


def read(folder, family_text=None):
    return recognize(read_checkpoint(find_source(folder)), family_text)


@pytest.fixture
def write(tmp_path):
    def write(family, **changes):
        config = SIZES | FAMILIES[family] | {"model_type": family} | changes
        tensors = family_tensors(family, config, "BF16")
        if family == "gpt_oss":  # It stores each expert as [in, out].
            for name in [name for name in tensors if name.endswith("_proj")]:
                experts, rows, columns = tensors[name].shape
                tensors[name] = tensors[name]._replace(shape=(experts, columns, rows))
        return write_checkpoint(tmp_path / "source", config, tensors, None)

    return write


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_is_used_once(family, write):
    model = read(write(family))
    tensors = convert(model).tensors
    used = Counter((w.stored.name, w.start) for tensor in tensors for w in tensor.weights)
    assert used == Counter((w.stored.name, w.start) for w in model.weights)
    stored = model.checkpoint.tensors.values()
    assert sum(math.prod(t.shape) for t in tensors) == sum(math.prod(t.shape) for t in stored)
    for tensor in tensors:
        is_matrix = len(tensor.shape) > 1 and tensor.name.endswith(".weight")
        spared = tensor.name.endswith(("ffn_gate_inp.weight", "per_layer_model_proj.weight"))
        assert (tensor.refusal is None) == (is_matrix and not spared), tensor.name


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ("llama", {"head_dim": 15}, "head_dim = 15"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": LONGROPE}, "longrope"),
        ("llama", {"rope_scaling": YARN | {"factor": 0.5}}, "YaRN factor"),
        ("llama", {"max_position_embeddings": 2**33}, "context_length"),
        ("qwen2", {"head_dim": 32}, "head_dim = 32"),
        ("qwen3", {"rope_scaling": LLAMA3}, "llama3"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts": 1025, "num_hidden_layers": 1}, "more than 1024 experts"),
        ("granitemoe", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"n_shared_experts": None}, "no shared experts"),
        ("deepseek_v3", {"num_hidden_layers": 27}, "q_lora_rank and 27 layers"),
        ("deepseek_v3", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("gemma4", {"vocab_size_per_layer_input": 32}, "vocab_size_per_layer_input"),
        ("gemma4", {"layer_types": [FULL] * 4}, "no sliding layer"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
        (
            "gemma4",
            {"layer_types": [FULL, SLIDING] + [FULL] * 2, "num_kv_shared_layers": 2},
            "shared keys",
        ),
        ("gpt_oss", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"layer_types": [SLIDING, FULL, FULL, FULL]}, "layer_types"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(family, changes, cause, write):
    model = read(write(family, **changes))
    with pytest.raises(InputError, match=rf"config\.json: .*{cause}"):
        convert(model)


@pytest.mark.parametrize(
    ("family", "changes", "departure"),
    [
        ("llama", {"rope_scaling": YARN | {"beta_fast": 32}, "hidden_act": "swish"}, None),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 1}}, None),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 1}}, "--yarn-beta-fast 1"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("mixtral", {"sliding_window": 4096}, "beyond 4,096 tokens"),
        ("mixtral", {"sliding_window": 8192}, None),
        ("qwen2", {"sliding_window": 16}, None),
        ("qwen2", WINDOW | {"max_window_layers": 3}, "beyond 16 tokens"),
        ("qwen2", WINDOW | {"max_window_layers": 4}, None),
        ("gpt_oss", {"rope_scaling": None}, "truncate"),
    ],
)
def test_ignored_settings_are_reported(family, changes, departure, write):
    found = convert(read(write(family, **changes))).warnings
    assert [departure in text for text in found] == [True] * bool(departure)


def test_other_families_are_refused(write):
    source = write("llama")
    with pytest.raises(InputError, match="no GGUF layout for a family from --family"):
        convert(read(source, 'extends = ["llama"]'))
    edit_json(source / "config.json", lambda config: config.update(model_type="other"))
    with pytest.raises(InputError, match="no GGUF layout for model_type 'other'"):
        convert(read(source))


def test_gemma4_at_full_size(tmp_path):
    model = read(gemma4_26b_a4b(tmp_path / "source"))
    converted = convert(model)
    shapes = {tensor.name: tensor.shape for tensor in converted.tensors}
    assert shapes["blk.0.ffn_gate_up_exps.weight"] == (128, 2 * 704, 2816)
    assert shapes["blk.5.attn_k.weight"] == (2 * 512, 2816)
    assert "blk.5.attn_v.weight" not in shapes
    assert converted.metadata["gemma4.attention.head_count_kv"].value == [8, 8, 8, 8, 8, 2] * 5
    keys, _ = metadata_of(tmp_path / "source", model.config.values, 262144)
    assert keys["tokenizer.ggml.model"].value == "gemma4"


@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from([(), (1,), (6,)]), st.integers(1, 99))
def test_paired_rows_in_pieces_of_any_size(heads, half, columns, limit):
    size = 2 * half
    shape = (heads * size, *columns)
    whole = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    order = [h * size + r % 2 * half + r // 2 for h in range(heads) for r in range(size)]
    expected = whole[order].ravel()
    stored = StoredTensor("q", "F32", shape, "f", 0)
    weight = Weight(WeightSpec(Role.ATTENTION_Q), stored, shape).with_paired_rows(size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_ELEMENTS", limit)
        grid = pieces.PieceGrid(shape, pieces.piece_shape_of(TargetTensor("q", [weight]), COPY))
        [projected] = weight.cuts(range(math.prod(pieces.choose_piece_shape(shape, 1))))
    for run in map(grid.elements, range(grid.count)):
        [cut] = weight.cuts(run)
        [span] = cut.spans()
        assert cut.extent == len(run) <= projected.extent
        data = whole.ravel().view(np.uint8)[span.offset : span.offset + span.size]
        np.testing.assert_array_equal(cut.values([data]).view(np.float32), expected[run])
        assert [whole[tuple(cut.position(i))] for i in range(len(run))] == list(expected[run])


def test_keys_keep_the_order_that_stored_jobs_have(write):
    keys = [key.partition(".")[2] for key in convert(read(write("deepseek_v3"))).metadata]
    assert keys.index("attention.value_length_mla") + 1 == keys.index("expert_count")
