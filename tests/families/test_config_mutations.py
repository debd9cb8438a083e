"""Each key of each family's config, spoilt in turn: a plan comes out, or our own error."""

import copy
import json
import os
import random
import shutil
from contextlib import suppress

import pytest
from generate_checkpoint import family_tensors, write_checkpoint
from support.targets import TARGETS
from support.tokenizer_files import write_byte_bpe

import streamq
from streamq.families.registry import family_names, load_family
from streamq.models.config import read_config

TRIES = int(os.environ.get("STREAMQ_TEST_MUTATIONS", "40"))  # For each family.
ABSENT = object()
VALUES = (
    ABSENT,
    None,
    "8",
    "\ud800",
    [[]],
    {"a": {}},
    True,
    2.0,
    float("nan"),
    0,
    -1,
    2**31,
    10**400,
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1}
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
    "architectures": ["Model"],
    **dict.fromkeys(("quantization_config", "text_config", "sliding_window", "layer_types")),
}
ROUTED = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
FAMILIES = {
    "deepseek_v3": ROUTED | {"rope_scaling": YARN | {"mscale_all_dim": 1}},
    "deepseek_v4": ROUTED
    | {"compress_ratios": [4, 128], "num_hash_layers": 1, "num_key_value_heads": 1, "o_groups": 2},
    "gemma4": {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
    | {"vocab_size_per_layer_input": 512, "per_layer_config": {"1": {"head_dim": 32}}},
    "glm4_moe": ROUTED,
    "gpt_oss": {"num_local_experts": 2},
    "granitemoe": {"num_local_experts": 2},
    "llama": {
        "rope_scaling": YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    },
    "mixtral": {"num_local_experts": 2, "sliding_window": 16},
    "nemotron_h": ROUTED | {"hybrid_override_pattern": "M*E", "num_nextn_predict_layers": 1},
    "qwen2": {"rope_parameters": YARN | {"rope_theta": 900.0}, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_5_moe": {"num_experts": 2, "full_attention_interval": 2},
    "qwen3_moe": {"num_experts": 2, "norm_topk_prob": True},
    "step3p5": {"moe_num_experts": 2, "moe_top_k": 2, "moe_layers_enum": "1"}
    | {"num_attention_groups": 2, "rope_theta": [900.0, 300.0], "swiglu_limits": [0, 1.0]},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_byte_bpe(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def paths_in(value, path=()):
    """Of a list, only the first entry."""
    keys = value if isinstance(value, dict) else [0] * (isinstance(value, list) and bool(value))
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


def mutated(config, path, value):
    config = inner = copy.deepcopy(config)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    if value is ABSENT:
        del inner[path[-1]]
    return config


@pytest.mark.parametrize("family", family_names())
def test_nothing_but_our_own_errors_comes_out(family, tokenizer, tmp_path):
    given = SIZES | FAMILIES[family] | {"model_type": family}
    config = read_config(given, "", load_family(family)).values  # With every default.
    tensors = family_tensors(family, given, "BF16")
    for name in [name for name in tensors if family == "gpt_oss" and name.endswith("_proj")]:
        experts, rows, columns = tensors[name].shape  # It stores each expert as [in, out].
        tensors[name] = tensors[name]._replace(shape=(experts, columns, rows))
    source = write_checkpoint(tmp_path / "m", config, tensors, None)
    shutil.copytree(tokenizer, source, dirs_exist_ok=True)
    assert streamq.plan(source).quantized_share > 0.5
    assert not [w for w in streamq.plan(source, to="bf16", bits=16).warnings if "implies" in w]

    cases = [(path, v, to) for path in paths_in(config) for v in VALUES for to in TARGETS]
    failures, planned = [], 0
    for path, value, target in random.Random(0).sample(cases, min(TRIES, len(cases))):
        (source / "config.json").write_text(json.dumps(mutated(config, path, value)))
        try:
            with suppress(streamq.InputError):
                streamq.plan(source, to=target, bits=16 if target == "bf16" else 8)
                planned += 1
        except Exception as error:
            failures.append(f"{path} = {value!r:.20} for {target}: {error!r:.150}")
    assert not failures, "\n".join(failures)
    assert planned > 0.1 * min(TRIES, len(cases)), "nearly every config was refused"
