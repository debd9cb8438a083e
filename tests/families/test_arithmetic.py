"""What every family's arithmetic.py must do. tests/runtimes holds its numbers to transformers'."""

import importlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from generate_checkpoint import RandomValues, generate, write_checkpoint
from support.estimates import recognized
from support.family_configs import config_of, tensors_of

from streamq.families.arithmetic import probing
from streamq.families.arithmetic.blocks import blocks_of, estimated_types
from streamq.families.arithmetic.layer import ProbedLayer, Threads
from streamq.families.registry import FOLDER, family_names
from streamq.models.roles import Role

each_type = pytest.mark.parametrize("model_type", estimated_types())


def arithmetic_of(model_type):
    return importlib.import_module(f"streamq.families.{model_type}.arithmetic")


def tiny_model(folder, model_type, **changes):
    family = getattr(arithmetic_of(model_type), "LAID_OUT_AS", model_type)
    config = config_of(family) | {"model_type": model_type} | changes
    del config["quantization_config"]
    runs = RandomValues(0, "BF16").runs
    return recognized(write_checkpoint(folder, config, tensors_of(family), runs))


def probed(model, threads):
    """The layers, after a pass through them. A layer may rely on no state but the one it gets."""
    source = model.checkpoint.source.folder
    outer, *layers = (ProbedLayer(source, block, threads) for block in blocks_of(model).values())
    state = probing.enter(outer)
    for layer in layers:
        assert {values.dtype for values in state.values()} == {np.dtype(np.float32)}
        state = probing.cross(layer, state)
    probing.leave(outer, state)
    return [outer, *layers]


@each_type
def test_it_notes_the_inputs_of_every_matrix_alike_on_any_threads(
    model_type, tmp_path, monkeypatch
):
    monkeypatch.setattr("streamq.families.arithmetic.layer.TASK_VALUES", 2000)
    model = tiny_model(tmp_path / "model", model_type)
    layers = probed(model, Threads())
    for layer in layers:
        for key, weight in layer.block.measured.items():
            if len(weight.shape) > 1 and weight.spec.role is not Role.PARAMETER:
                rows = layer.importance[key]
                assert rows.shape[1] == weight.shape[-1], key
                assert np.isfinite(rows).all() and rows.any(), key
    with ThreadPoolExecutor(3) as pool:
        shared = probed(
            model,
            Threads(
                pool, 3, lambda task: pool.submit(cloudpickle.loads(cloudpickle.dumps(task))), 3
            ),
        )
    np.testing.assert_equal([a.importance for a in shared], [b.importance for b in layers])


@each_type
def test_a_config_that_cannot_run_gets_no_estimate(model_type, tmp_path):
    assert blocks_of(tiny_model(tmp_path / "model", model_type, rms_norm_eps=-1)) == {}


@each_type
def test_it_states_only_facts_that_are_read(model_type):
    facts = {name for name in vars(arithmetic_of(model_type)) if re.fullmatch(r"[A-Z]\w*", name)}
    assert set(filter(str.isupper, facts)) <= {"LAID_OUT_AS"}
    assert ("LAID_OUT_AS" in facts) == (model_type not in family_names() or model_type == "mistral")


def test_the_shared_parts_name_no_family():
    names = "|".join(re.match("[a-z]+(_oss|_h|3p5)?", name)[0] for name in estimated_types())
    for file in (FOLDER / "arithmetic").glob("*.py"):
        code = file.read_text().replace("llama.cpp", "")
        assert not re.findall(names.replace("_", "."), code, re.IGNORECASE), file


def test_planning_imports_no_kernel_and_no_other_family(tmp_path):
    source = generate(tmp_path / "model", "llama", headers_only=True)
    code = "import sys, streamq; streamq.plan(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, source], text=True).split()
    loaded = [name for name in modules if re.fullmatch(r"numba|.*families\.\w+\.arithmetic", name)]
    assert loaded == ["streamq.families.llama.arithmetic"]
