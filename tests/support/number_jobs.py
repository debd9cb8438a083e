"""Every target with every way of choosing its codes, on one tiny model."""

import pytest

import streamq
from support.files import manifest_of
from support.gguf_sources import write_imatrix
from support.targets import QUANTIZING_TARGETS, tiny_model

EXPERT = "model.layers.0.mlp.experts.1.down_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
NORM = "model.layers.0.input_layernorm.weight"

_FOUR_BITS = {"gguf": {"recipe": "Q4_K_M"}, "auto-round": {"bits": 4}}
JOBS = {
    **{
        f"{target}-{way}": {"to": target, **options, **_FOUR_BITS.get(target, {})}
        for target in QUANTIZING_TARGETS
        for way, options in [
            ("rtn", {"method": "rtn"}),
            ("estimate", {"method": "search"}),
            ("imatrix", {"method": "search", "imatrix": True}),
        ]
    },
    **{f"{t}-budget": {"to": t, "bpw": 12, "method": "search"} for t in QUANTIZING_TARGETS},
    "nvfp4": {"to": "compressed-tensors", "recipe": "NVFP4A16", "method": "search"},
    "fp8": {"to": "compressed-tensors", "recipe": "FP8_BLOCK"},
    "bf16": {"to": "bf16", "bits": 16},
}
every_job = pytest.mark.parametrize("job", JOBS)


def small_model(folder, **sizes):
    return tiny_model(folder, layers=1, **sizes)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The model, with a GGUF file and an imatrix of it beside it."""
    folder = small_model(tmp_path_factory.mktemp("numbers") / "model")
    streamq.quantize(folder, folder.parent / "model.gguf", bits=16)
    write_imatrix(folder.parent / "imatrix.gguf", folder.parent / "model.gguf")
    return folder


@pytest.fixture
def options(job, plain):
    imatrix = {"imatrix": plain.parent / "imatrix.gguf"} if "imatrix" in JOBS[job] else {}
    return JOBS[job] | imatrix


def written(output):
    """What tells one output's weights from another's."""
    records = manifest_of(output)["outputs"]
    return {r["name"]: (r["codec"], r["checksums"], r.get("global_scale")) for r in records}
