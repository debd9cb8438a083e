"""Targets, by the names that --to takes, and the further files that --emit adds to them."""

from streamq.targets.axquant_manifest import add_axquant_manifest
from streamq.targets.bf16 import Bf16Target
from streamq.targets.compressed.auto_round import AutoRoundTarget
from streamq.targets.compressed.compressed_tensors import CompressedTensorsTarget
from streamq.targets.gguf.target import GgufTarget
from streamq.targets.jang import JangTarget
from streamq.targets.mlx import MlxTarget
from streamq.targets.safetensors import SafetensorsTarget
from streamq.targets.target import Target

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        MlxTarget(),
        JangTarget(),
        GgufTarget(),
        CompressedTensorsTarget(),
        AutoRoundTarget(),
        SafetensorsTarget(),
        Bf16Target(),
    )
}
EMITTERS = {"axquant": add_axquant_manifest}
