"""What GGUF cannot be made from."""

import json

import pytest
from generate_checkpoint import generate
from support.files import edit_json, edit_tensors
from support.gguf_sources import gguf_ready, write_hollow

import streamq
from streamq.api import inspect
from streamq.errors import InputError
from streamq.evaluation.output_files import read_output


@pytest.fixture
def source(tmp_path):
    return gguf_ready(tmp_path / "source", "qwen3", layers=1, hidden=64, width=32)


def rename(source, new_name):
    def change(tensors):
        for name in list(tensors):
            values = tensors.pop(name)
            if new_name(name):
                tensors[new_name(name)] = values

    edit_tensors(source, change)


def test_a_known_family_in_an_unknown_wrapper_is_not_blamed(source):
    rename(source, lambda name: name.replace("model.", "model.text_model.", 1))
    inner = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps({"model_type": "idefics3", "text_config": inner})
    )
    with pytest.raises(InputError, match="no GGUF layout for model_type 'idefics3'"):
        streamq.plan(source, to="gguf")
    with pytest.raises(InputError, match="how model_type 'idefics3' holds its qwen3 model"):
        streamq.plan(source, to="mlx")


def test_another_runtime_is_not_blamed(tmp_path):
    source = generate(tmp_path / "source", "llama", headers_only=True)
    edit_json(source / "config.json", lambda config: config.update(model_type="gpt2"))
    with pytest.raises(InputError, match="no GGUF layout for model_type 'gpt2'") as raised:
        streamq.plan(source, to="gguf")
    assert "mlx" not in str(raised.value)


@pytest.mark.parametrize(("kind", "size"), [("Q2_0", 144), ("F8_E4M3", 512), ("IQ2_XS", 148)])
def test_a_type_without_a_decoder_is_named(kind, size, tmp_path):
    tensors = {"token_embd.weight": ("Q4_K", (2, 256)), "output.weight": (kind, (2, 256))}
    file = write_hollow(tmp_path / "m.gguf", "llama", tensors)
    found = {group.name: (group.dtype, group.bytes) for group in inspect(file).groups}
    assert found == {"token_embd.weight": ("Q4_K", 288), "output.weight": (kind, size)}
    for read in (streamq.plan, streamq.open, read_output):
        with pytest.raises(InputError, match=f"output.weight is {kind} .* cannot decode"):
            read(file)


@pytest.mark.parametrize("name", ["IQ2_XXS", "iq3_m", "IQ1_S", "TQ2_0", "Q2_0", "gguf:iq2_m"])
def test_a_preset_that_only_llama_cpp_has(name, source):
    with pytest.raises(InputError, match=f"{name.upper().removeprefix('GGUF:')} is not supported"):
        streamq.plan(source, recipe=name)
