"""The probes' pass, against transformers' on the same tokens."""

import re

import large_families
import numpy as np
import pytest
from oracles import relative_error, torch
from recipe_families import tiny
from support.estimates import estimated, estimated_names, recognized
from tiny_moe_models import CASES, ROPE, SIZES, random_model, store

from streamq.families.arithmetic.blocks import estimated_types
from streamq.families.arithmetic.layer import PROBES, probe_tokens
from streamq.families.registry import family_of
from streamq.importance.imatrix_names import ImatrixNames
from streamq.models.weights import read_values

WIDE = {"sliding_window": 128, "vocab_size_per_layer_input": 256}
PLAIN = {"intermediate_size": 100, "rope_parameters": ROPE}  # Rows that end within a vector.
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
QWEN_MOE = {"head_dim": 32, "num_experts": 12, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
MODELS = {
    "llama": ("llama", PLAIN | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", PLAIN),
    "ministral": ("ministral", PLAIN | {"head_dim": 32}),
    "granite": ("granite", PLAIN | GRANITE),
    "granitemoe": ("granitemoe", PLAIN | GRANITE | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", PLAIN),
    "qwen2": ("qwen2", PLAIN),
    "qwen3": ("qwen3", PLAIN | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", PLAIN | QWEN_MOE),
    **{
        case: (CASES[case][0], CASES[case][1] | WIDE)
        for case in (
            "deepseek",
            "deepseek fused, no query rank, every group",
            "glm",
            "gpt-oss",
            "qwen",
            "gemma moe",
            "gemma sharing keys",
        )
    },
}
MODELS["gpt-oss, another alpha"] = ("gpt_oss", MODELS["gpt-oss"][1] | {"swiglu_alpha": 0.6})
# The estimate leaves out how these slow the rope, which tells only over a long context.
LONG_YARN = {"original_max_position_embeddings": 10**6}
RECIPE_MODELS = {
    "nemotron_h": {"hybrid_override_pattern": "ME*-", "moe_latent_size": 64},
    "step3p5": WIDE | {"rope_scaling": None},
    "deepseek_v4": WIDE | {"index_topk": 32, "rope_scaling": None},
}


def inputs_by_weight(model, tokens):
    """What enters each linear layer, by the bytes of its weight."""
    seen = {}

    def note(module, inputs):
        seen[module.weight.detach().numpy().tobytes()] = inputs[0].numpy().copy()

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(note)
    with torch.no_grad():
        model(torch.tensor([tokens]), use_cache=False)
    return seen


def check(torch_model, folder):
    model = recognized(folder)
    tokens = probe_tokens(model.config.count("vocab_size"), model.config.values.get("bos_token_id"))
    check_against(inputs_by_weight(torch_model, tokens), model)


def check_against(seen, model):
    estimate, names, errors = estimated(model), estimated_names(model), {}
    for weight, slot in ImatrixNames(model).weights:
        if re.search("embed.*per_layer|ngram_embedding", weight.stored.name):
            continue
        assert slot.name in names
        row = estimate.row(slot.name, slot.matrices - 1)()
        assert row.shape == (slot.columns,)
        inputs = seen.get(read_values(model.checkpoint.source.folder, weight).tobytes())
        if inputs is not None:
            squares = np.square(inputs).reshape(PROBES, -1, slot.columns)[:, -1]
            errors[slot.name] = relative_error(row, squares.mean(axis=0))
    # Every layer shows in the head's input, experts included.
    assert {"output.weight", "token_embd.weight"} & errors.keys()
    assert len(errors) > 6
    assert max(errors.values()) < 0.004, str(errors)  # The rounding of BF16.


@pytest.mark.parametrize("case", MODELS)
def test_the_estimate_is_a_forward_pass(case, shared_model, tmp_path):
    model_type, settings = MODELS[case]
    if settings.get("rope_parameters", ROPE)["rope_type"] == "yarn":
        settings = settings | {"rope_parameters": settings["rope_parameters"] | LONG_YARN}
    model = random_model(model_type, SIZES | settings)
    check(*store(model, tmp_path, shared_model, torch.float32, "fused" in case))


@pytest.mark.parametrize("family", RECIPE_MODELS)
def test_the_estimate_is_a_forward_pass_of_the_recipes_families(family, tmp_path):
    made = tiny(family, tmp_path, **RECIPE_MODELS[family])
    check(made.model, made.folder)


def test_every_estimate_is_checked_here():
    types = {*RECIPE_MODELS, *(model_type for model_type, _ in MODELS.values())}
    families = {family.name for family in map(family_of, types) if family}
    assert {*types, *families, *large_families.CASES, "kimi_k3"} >= set(estimated_types())
