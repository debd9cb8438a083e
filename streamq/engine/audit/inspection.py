"""`inspect`: what a source or an output holds, from its headers or its manifest."""

import math

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.engine.stores.finished import Finished
from streamq.planning.summary import Row, fold, totals
from streamq.results import Inspection


def inspect_source(checkpoint: Checkpoint) -> Inspection:
    tensors = checkpoint.tensors.values()
    weights, size = sum(math.prod(t.shape) for t in tensors), sum(t.size for t in tensors)
    family = (checkpoint.config or {}).get("model_type")
    return Inspection(
        kind="source",
        target=None,
        family=family if isinstance(family, str) else None,
        tensors=len(tensors),
        weights=weights,
        bytes=size,
        bits_per_weight=8 * size / max(weights, 1),
        relative_error=None,
        files=[*checkpoint.weight_files, *checkpoint.side_files],
        groups=fold(Row(t.name, t.shape, t.dtype, t.size) for t in tensors),
    )


def inspect_output(finished: Finished) -> Inspection:
    manifest, sums = finished.manifest, totals(finished.store.layout)
    reasons = {name: tensor.reason for tensor in manifest.tensors for name in tensor.outputs}
    return Inspection(
        kind="output",
        target=manifest.settings.to,
        family=manifest.family,
        tensors=len(manifest.outputs),
        weights=sums.weights,
        bytes=sum(tensor.size for tensor in manifest.outputs),
        bits_per_weight=sums.bits_per_weight,
        relative_error=manifest.error.relative,
        files=[file.name for file in manifest.files],
        groups=fold(
            Row(t.name, t.shape, t.dtype, t.size, t.codec, reasons.get(t.name))
            for t in manifest.outputs
        ),
    )
