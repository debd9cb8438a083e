"""The pass that holds one layer at a time gives the logits of transformers' whole model."""

import large_families
import pytest
import recipe_families
import tiny_moe_models
from generate_checkpoint import FAMILIES, generate
from oracles import load_in_torch, relative_error, torch, torch_logits
from streamed import opened, some_tokens, streamed_logits
from support.files import edit_json, edit_tensors

import streamq
from streamq.families.registry import family_names
from streamq.forward import ends
from streamq.forward.forward_pass import ForwardPass
from streamq.forward.parameters import as_tensor
from streamq.forward.states import States

TOKENS = some_tokens()
CASES = (
    "deepseek",
    "kimi wrapped",
    "glm",
    "gpt-oss oblong",
    "qwen",
    "qwen wrapped, fused",
    "gemma moe wrapped",
    "gemma sharing keys",
)
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(ends, "HEAD_ROWS", 100)
    monkeypatch.setattr(ends, "_LONGEST_READ", 5000)


def test_the_cases_cover_every_family():
    cases = {tiny_moe_models.CASES[case][0].removesuffix("_text") for case in CASES}
    cases.add("kimi_k3")  # test_kimi_k3.py shows that it is refused.
    assert {*FAMILIES, *recipe_families.FAMILIES, *cases, *large_families.CASES} >= set(
        family_names()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_families(family, tmp_path):
    changes = GRANITE | {"tie_word_embeddings": True} if family == "granitemoe" else {}
    folder = generate(tmp_path / "model", family, experts=12, **changes)
    expected = torch_logits(load_in_torch(folder), TOKENS)
    assert relative_error(streamed_logits(folder, TOKENS), expected) < 1e-5


@pytest.mark.parametrize("case", CASES)
def test_families_as_transformers_saves_them(case, tmp_path, shared_model):
    whole, folder = tiny_moe_models.saved(tmp_path, shared_model, case)
    if case == "kimi wrapped":
        edit_json(folder / "config.json", tiny_moe_models.as_published)
    assert relative_error(streamed_logits(folder, TOKENS), torch_logits(whole, TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("nemotron_h", "published"),
        ("nemotron_h", "saved"),
        ("step3p5", "published"),
        ("deepseek_v4", "native"),
    ],
)
def test_families_as_published(family, form, tmp_path):
    """The last is in FP8 and FP4."""
    tiny = recipe_families.tiny(family, tmp_path, form)
    tokens = recipe_families._LONG if family == "deepseek_v4" else recipe_families._SHORT
    assert relative_error(streamed_logits(tmp_path, tokens), tiny.reference_logits()) < 1e-5


@pytest.mark.parametrize("family", ["phi3", "qwen2_moe"])
def test_unknown_families(family, tmp_path, shared_model):
    experts = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    sizes = tiny_moe_models.SIZES | experts | {"intermediate_size": 96, "pad_token_id": 0}
    whole = tiny_moe_models.random_model(family, sizes)
    tiny_moe_models.store(whole, tmp_path, shared_model, torch.float32, fused=False)
    assert relative_error(streamed_logits(tmp_path, TOKENS), torch_logits(whole, TOKENS)) < 1e-5


@pytest.mark.parametrize("case", ["deepseek", "qwen"])
def test_a_source_in_the_layout_of_mlx(case, tmp_path, shared_model):
    """It has split matrices, and shifted norms."""
    whole, folder = tiny_moe_models.saved(tmp_path / "model", shared_model, case)
    streamq.quantize(folder, tmp_path / "mlx", bits=16)
    found = streamed_logits(tmp_path / "mlx", TOKENS)
    assert relative_error(found, torch_logits(whole, TOKENS)) < 1e-5


def test_gradients_reach_every_weight_of_a_layer(tmp_path, shared_model):
    model, values = opened(tiny_moe_models.saved(tmp_path, shared_model, "deepseek")[1])
    runner = ForwardPass(model, some_tokens(8))
    states, calls = runner.start(values)
    layer, given = runner.layers[1], []

    def tensors(weight):
        given.append((weight, as_tensor(values(weight)).requires_grad_()))
        return given[-1][1]

    with layer.loaded(tensors):
        layer(states[0], calls[0][1]).square().sum().backward()
    matrices = [tensor for weight, tensor in given if len(weight.shape) > 1]
    assert any(weight.expert for weight, _ in given)
    assert all(tensor.grad.abs().sum() > 0 for tensor in matrices)
    assert all(tensor.is_meta for tensor in layer.module.state_dict().values())


def test_states_on_disk_read_back(tmp_path):
    states, tensors = States(True, tmp_path), [torch.randn(2, 5, 4), torch.randn(1, 5, 4)]
    states[0], states[1] = tensors
    states[0] = tensors[0] = torch.randn(2, 5, 2)
    assert all(map(torch.equal, states, tensors)) and len(states) == 2
    assert not list(tmp_path.iterdir())


def test_a_parameter_with_no_weight_is_refused(tmp_path):
    folder = generate(tmp_path / "model", "llama", model_type="mistral")
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.self_attn.k_proj.weight"))
    with pytest.raises(streamq.InputError, match=r"layers.1.self_attn.k_proj.weight has no weight"):
        ForwardPass(opened(folder)[0], TOKENS)


def test_a_model_with_code_of_its_own_is_refused(tmp_path):
    own = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    folder = generate(tmp_path / "model", "llama", **own)
    with pytest.raises(streamq.InputError, match="never runs a checkpoint's own code"):
        ForwardPass(opened(folder)[0], TOKENS)
