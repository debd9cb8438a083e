"""Targets, by the names that --to takes."""

from streamq.targets.mlx import MlxTarget
from streamq.targets.safetensors import SafetensorsTarget
from streamq.targets.target import Target

TARGETS: dict[str, Target] = {target.name: target for target in (MlxTarget(), SafetensorsTarget())}
