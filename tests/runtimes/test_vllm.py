"""vLLM's own loader takes our outputs, and puts each value where it puts the source's."""

from pathlib import Path

import numpy as np
import pytest
from catalogue.stand_ins import published, write_stand_in
from support.activations import STATIC_PRESETS, quantize_on_text
from support.vllm_verdicts import value_errors, vllm_verdicts

import streamq

pytest.importorskip("transformers")
from compressed_oracle import tensors_in, tiny
from server_families import saved

W4A16 = {"recipe": "W4A16"}
FOR_VLLM = W4A16 | {"runtime": "vllm"}
MXFP4 = {"to": "auto-round", "bits": 4}
CACHED = {"kv_cache": "fp8"}
STATIC = {
    f"{source}, in {preset}": {"recipe": preset, **CACHED}
    for source in ("llama", "qwen3_moe")
    for preset in ("NVFP4", "FP8", "W8A8")
}


def wider(*patterns):
    return {"rule": [f"{pattern}=W8A16" for pattern in patterns]}


# By source and purpose.
JOBS = {
    "granitemoe, for both": W4A16,
    "granitemoe, for vLLM": FOR_VLLM,
    "gpt_oss, for both": W4A16,
    "gpt_oss, as auto-round": MXFP4 | {"runtime": "vllm"},
    "qwen3_moe, with a head": W4A16 | {"rule": "lm_head=W4A16"},
    "qwen3_moe, with unlike experts": MXFP4 | {"rule": "layers.1.mlp.experts=MXFP8"},
    "qwen3_moe, with plain experts": MXFP4 | {"rule": "layers.1.mlp.experts=copy"},
    "deepseek_v32, with an indexer": W4A16,
    "deepseek_v32, in NVFP4": {"recipe": "NVFP4"},
    **STATIC,
}
PUBLISHED_JOBS = {
    "DeepSeek-V3.2, with a drafter": W4A16,
    "DeepSeek-V3.2, with an unlike drafter": W4A16 | wider("layers.4"),
    "DeepSeek-V4-Flash, for both": W4A16,
    "DeepSeek-V4-Flash, with an unlike drafter": W4A16 | wider("mtp"),
    "DeepSeek-V4-Flash, as auto-round": MXFP4 | {"runtime": "vllm"},
    "GLM-4.5-Air, as auto-round": MXFP4,
    "GLM-4.5-Air, with a drafter that is not measured": {"recipe": "NVFP4", **CACHED},
    "Kimi-K3, for both": W4A16,
    "MiMo-V2-Flash, with an unlike drafter": W4A16 | wider("mtp"),
    "MiniMax-M3, as auto-round": MXFP4 | {"runtime": "vllm"},
    "Mixtral-8x7B, as auto-round": MXFP4,
    "Qwen3-VL-30B-A3B, for both": W4A16,
    "Qwen3-VL-30B-A3B, with a head": FOR_VLLM | wider("lm_head"),
    "Step-3.5-Flash, for both": W4A16,
    "Step-3.5-Flash, with an unlike drafter": FOR_VLLM | wider("layers.5"),
    "gemma-4-26B-A4B, for both": W4A16,
    "gemma-4-26B-A4B, with unlike attention": FOR_VLLM | wider("layers.5.self_attn"),
}
# The same jobs for transformers alone, which show that the loader can fail.
CONTROLS = ("granitemoe, for both", "deepseek_v32, with an indexer")


def tiny_source(folder, name):
    if name != "deepseek_v32":
        return saved(folder, name)
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes = {"num_key_value_heads": 4, "q_lora_rank": 128, "moe_intermediate_size": 128}
    return tiny(
        folder,
        name,
        topk_method="noaux_tc",
        first_k_dense_replace=1,
        index_n_heads=4,
        **experts,
        **sizes,
    )


def verdicts_on(jobs, write_source, folder):
    """For each job, those on its output and on its source."""
    names = {job: job.partition(",")[0] for job in jobs}
    sources = {name: write_source(folder / name, name) for name in dict.fromkeys(names.values())}
    outputs = {job: folder / f"output-{number}" for number, job in enumerate(jobs)}
    for job, options in jobs.items():
        if options.get("recipe") in STATIC_PRESETS or "kv_cache" in options:
            quantize_on_text(sources[names[job]], outputs[job], **options)
        else:
            streamq.quantize(sources[names[job]], outputs[job], method="rtn", **options)
    folders = sources | outputs
    found = dict(zip(folders, vllm_verdicts(folders.values(), "--sketches"), strict=True))
    return {job: (found[job], found[names[job]]) for job in jobs}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    controls = {f"{job}: control": JOBS[job] | {"runtime": "transformers"} for job in CONTROLS}
    return verdicts_on(JOBS | controls, tiny_source, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def published_verdicts(tmp_path_factory):
    if not published():
        pytest.skip("STREAMQ_TEST_PUBLISHED names no folder")

    def stand_in(folder, name):
        return write_stand_in(folder, name, plain=True)

    return verdicts_on(PUBLISHED_JOBS, stand_in, tmp_path_factory.mktemp("vllm"))


def assert_loads(output, source):
    assert output["loads"], {key: own for key, own in output.items() if key != "sketches"}
    assert output["model"] == source["model"]
    name, error = max(value_errors(output, source).items(), key=lambda item: item[1])
    assert 0.001 < error < 0.25, name


@pytest.mark.parametrize("job", JOBS)
def test_values_land_where_those_of_the_source_do(job, verdicts):
    assert_loads(*verdicts[job])


@pytest.mark.parametrize("job", STATIC)
def test_every_scale_is_taken_up_and_joined_layers_agree(job, verdicts):
    output, _ = verdicts[job]
    written = {
        name: float(values)
        for name, values in tensors_in(Path(output["folder"])).items()
        if name.endswith("scale") and values.numel() == 1
    }
    loaded = {name: np.array(values) for name, values in output["scales"].items()}
    assert {x for values in loaded.values() for x in values.flat} == set(written.values())
    for name, values in loaded.items():
        if name.endswith((".k_scale", ".v_scale")):
            assert values == written[name.replace(".attn.", ".")]
        elif "experts" in name and "weight" in name:  # Each expert has its own, for gate and up.
            assert (values.T[0] == values.T).all() or values.ndim == 1, name
        else:
            assert np.ptp(values) == 0, name


@pytest.mark.parametrize("job", CONTROLS)
def test_an_output_for_transformers_alone_does_not_load(job, verdicts):
    output, _ = verdicts[f"{job}: control"]
    assert output["rejected"]
    assert output["unloaded"]


@pytest.mark.slow
@pytest.mark.parametrize("job", PUBLISHED_JOBS)
def test_published_models_load_with_their_drafters(job, published_verdicts):
    assert_loads(*published_verdicts[job])
