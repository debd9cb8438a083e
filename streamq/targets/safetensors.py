"""Any tensors, under their own names. Only the manifest says how to decode them."""

from collections.abc import Sequence
from dataclasses import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.models.weights import Model, TargetTensor, as_plain_tensors
from streamq.targets.shards import shard
from streamq.targets.target import Decision, Files, Request, SourceOptions, Target


class SafetensorsTarget(Target):
    name = "safetensors"
    copies_side_files = False  # Beside a config, a runtime would take the codes for weights.

    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model:
        return as_plain_tensors(replace(checkpoint, side_faults=()))  # No side file is read.

    def arrange(self, model: Model) -> list[TargetTensor]:
        ordered = sorted(model.weights, key=lambda weight: weight.stored.name)
        return [TargetTensor(weight.stored.name, [weight]) for weight in ordered]

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        return shard(decisions, "{}.{}".format, request.shard_size, {"streamq": request.note})
