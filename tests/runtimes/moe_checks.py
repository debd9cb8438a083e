"""The layout check and the packing check, for a model that is still in memory."""

from decoded_models import with_decoded_weights
from oracles import (
    mlx_logits,
    relative_error,
    torch_logits,
)
from support.files import manifest_of

import streamq


def check_layout(model, source, output):
    result = streamq.quantize(source, output, bits=16)
    assert not [warning for warning in result.warnings if "ignores" in warning]
    assert relative_error(mlx_logits(output), torch_logits(model)) <= 1e-4


def check_packing(model, source, output, **options):
    """Leaves the decoded weights in `model`."""
    streamq.quantize(source, output, shard_size="200KB", **options)
    assert streamq.plan(source, text_only=True, **options).quantized_share > 0.9
    check_decoded(model, output)


def check_decoded(model, output):
    expected = torch_logits(with_decoded_weights(model, output))
    assert relative_error(mlx_logits(output), expected) <= 1e-5


def dropped(output):
    return {t["name"] for t in manifest_of(output)["tensors"] if t["status"] == "dropped"}
