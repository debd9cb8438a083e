"""A part of the catalogue, with one model for each way in which makers' checkpoints are odd."""

import pytest

pytest.importorskip("mlx_lm")

from catalogue import table
from catalogue.checking import TARGETS, StandIn, State, settle_in_vllm
from catalogue.stand_ins import published
from support import current_llama_cpp

SAMPLE = (
    "DeepSeek-V3.2",  # FP8 scales that belie the config, an indexer, and a prediction layer.
    "GLM-5.2-FP8",  # Layers that share an indexer.
    "Devstral-Small-2",  # Scales of activations, and a tower.
    "MiMo-V2-Flash",  # Generic rules, and a window that runtimes count differently.
    "MiniMax-M2.5",  # Fewer shards than their names say.
    "Qwen3-VL-30B-A3B",  # Fused, transposed experts.
)
if not current_llama_cpp.FOLDER:  # CI has time for two, and its llama.cpp has no indexer.
    SAMPLE = ("DeepSeek-V3.2", "Qwen3-VL-30B-A3B")
PAIRS = [
    (name, runtime)
    for name in SAMPLE
    for runtime in TARGETS
    if current_llama_cpp.FOLDER or runtime != "llama.cpp" or name != "DeepSeek-V3.2"
]

pytestmark = pytest.mark.skipif(not published(), reason="STREAMQ_TEST_PUBLISHED names no folder")


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    models = {name: StandIn(tmp_path_factory.mktemp("catalogue"), name) for name in SAMPLE}
    found = [each for name, runtime in PAIRS for each in models[name].check(runtime)]
    settle_in_vllm(found)
    return found


@pytest.mark.parametrize(("name", "runtime"), PAIRS)
def test_each_pair_fares_as_the_manual_says(name, runtime, verdicts):
    own = [each for each in verdicts if (each.model, each.column) == (name, runtime)]
    assert all(each.state is not State.FAULT for each in own), list(map(str, own))
    assert table.read()[name, runtime].startswith(table.cell(own[:1]))


def test_the_manual_lists_every_model():
    assert {name for name, _ in table.read()} == set(published())
    assert "not checked" not in table.read().values()
