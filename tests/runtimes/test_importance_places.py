"""Importance must meet a matrix's inputs, however a target cuts or turns the stored tensor."""

import pytest
import tiny_moe_models
from streamed import opened
from support.plans import plan_of

from streamq.importance.imatrix_names import ImatrixNames
from streamq.importance.matching import takes_importance


@pytest.mark.parametrize(
    ("case", "to", "left_out"),
    [
        ("gpt-oss", "auto-round", None),
        ("gpt-oss", "safetensors", "experts."),  # Stored as [in, out].
        ("deepseek", "compressed-tensors", "kv_b_proj"),  # Its entries are for other layouts.
    ],
)
def test_only_matrices_that_lie_as_measured_are_guided(case, to, left_out, shared_model, tmp_path):
    folder = tiny_moe_models.saved(tmp_path / "model", shared_model, case)[1]
    plan = plan_of(folder, to=to, method="search")
    names = {d.tensor.name for d in plan.decisions if takes_importance(d)}
    unguided = {name for name in names if left_out and left_out in name}
    assert bool(unguided) == bool(left_out)
    covers = plan.rounding.importance.covers
    assert (
        names - {d.tensor.name for d in plan.decisions if covers(d.tensor.weights[0])} == unguided
    )


def test_columns_that_llama_cpp_reorders_have_a_name_of_their_own(shared_model, tmp_path):
    folder = tiny_moe_models.saved(tmp_path / "model", shared_model, "qwen")[1]
    names = {slot.name for _, slot in ImatrixNames(opened(folder)[0]).weights}
    assert "blk.0.mixer_out.weight" in names
    assert not any("ssm_out" in name for name in names)
