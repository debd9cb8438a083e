"""Each model type that counts as tested, loaded as the plan's warnings say."""

import pytest

pytest.importorskip("compressed_tensors")

import transformers
from architectures import outputs, saved
from compressed_oracle import distance

import streamq
from streamq.families import tested

DEQUANTIZE = "CompressedTensorsConfig(dequantize=True)"


@pytest.mark.slow_except("bert", "t5", "whisper")
@pytest.mark.parametrize("model_type", tested.tested_types()["transformers"])
def test_it_loads_as_the_plan_says(model_type, tmp_path):
    expected = outputs(source := saved(tmp_path / "source", model_type), model_type)
    result = streamq.quantize(source, output := tmp_path / "out", recipe="W8A16", method="rtn")
    assert not any("untested" in warning for warning in result.warnings)
    options = {}
    if any(DEQUANTIZE in warning for warning in result.warnings):
        with pytest.raises(AttributeError, match="no attribute 'weight'"):
            outputs(output, model_type)
        with pytest.raises(streamq.InputError, match="--strict refuses"):
            streamq.plan(source, recipe="W8A16", strict=True)
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    assert distance(outputs(output, model_type, **options), expected) < 0.03


def test_a_model_of_which_nothing_can_be_quantized_is_refused(tmp_path):
    source = saved(tmp_path / "source", "gpt2")
    with pytest.raises(streamq.InputError, match=r"none of the weights.*Conv1D"):
        streamq.quantize(source, tmp_path / "out", recipe="W8A16")
    assert not (tmp_path / "out").exists()
    streamq.quantize(source, tmp_path / "out", to="compressed-tensors", bits=16)
    assert distance(outputs(tmp_path / "out", "gpt2"), outputs(source, "gpt2")) < 0.01


def test_an_untested_type_always_warns(tmp_path):
    source = saved(tmp_path / "source", "helium")
    [warning] = streamq.plan(source, recipe="W8A16", strict=True).warnings
    assert "helium is untested" in warning
