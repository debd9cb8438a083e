"""Published models, by Hub id. MLX is slow on a CPU, so it loads and decodes, and torch runs."""

import shutil

import numpy as np
import pytest
from oracles import load_in_torch, mlx_lm, put_decoded_weights, torch_logits
from support.commands import run_json
from support.files import contents, manifest_of

import streamq

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A river begins as rain or melting snow high in the mountains. Small streams join one another "
    "as they run downhill, and the water carries sand and stones along with it. Over thousands of "
    "years the river cuts a valley into the rock. When it reaches the flat land near the sea, it "
    "slows down and drops what it has carried, and the soil there is often very good for farming. "
    "That is why many of the oldest cities in the world were built on the banks of great rivers."
)


@pytest.mark.slow_except("*SmolLM2*")
@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_8_bits_predict_nearly_the_same_tokens(name, tmp_path):
    output = tmp_path / "out"
    run_json("quantize", name, output, "--bits", "8", "--memory", "512MiB")
    hub = manifest_of(output)["hub"]
    assert hub["model"] == name
    assert len(hub["commit"]) == 40

    tokens = np.array([mlx_lm.load(str(output))[1].encode(TEXT)])
    model = load_in_torch(name)
    before = torch_logits(model, tokens)[0]
    after = torch_logits(put_decoded_weights(model, output), tokens)[0]
    p, q = (
        logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in (before, after)
    )
    agreement = np.mean(before.argmax(1) == after.argmax(1))
    divergence = np.mean(np.sum(np.exp(p) * (p - q), axis=1))
    print(f"{name}: top-1 agreement {agreement:.3f}, KL divergence {divergence:.5f}")
    assert agreement >= 0.93
    assert divergence < 0.01
    shutil.rmtree(output)


@pytest.mark.slow
def test_a_hub_id_and_its_url_agree_and_only_the_id_downloads(tmp_path):
    fresh = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    planned = run_json("plan", SMOL, env=fresh)
    run_json("quantize", f"hf://{SMOL}", tmp_path / "streamed", env=fresh)
    assert not list(tmp_path.glob("hub/**/*.safetensors"))
    result = run_json("quantize", SMOL, tmp_path / "out", "--revision", "main", env=fresh)
    assert list(tmp_path.glob("hub/**/*.safetensors"))
    assert result["output_bytes"] == planned["output_bytes"]
    assert contents(tmp_path / "out") == contents(tmp_path / "streamed")
    offline = run_json("plan", SMOL, env=fresh | {"HF_HUB_OFFLINE": "1"})
    assert offline["fingerprint"] == planned["fingerprint"]
    assert "cannot be reached" in offline["warnings"][0]


def test_a_revision_that_does_not_exist_is_named():
    with pytest.raises(streamq.InputError, match="no-such-branch"):
        streamq.plan(SMOL, revision="no-such-branch")
