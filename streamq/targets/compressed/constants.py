"""The small tensors beside a matrix: its shape, and the scales that are one number each."""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from streamq.codecs.compressed import CompressedCodec
from streamq.containers.dtypes import narrow
from streamq.models.weights import Model
from streamq.targets.compressed.kv_cache import key_projections
from streamq.targets.compressed.modules import ModuleModel
from streamq.targets.shards import Constant
from streamq.targets.target import Decision, Request

_UNMEASURED = 0.0  # It keeps a scale's place in a plan, and is never written.


def constants_of(model: Model, request: Request) -> Callable[[Decision], Iterator[Constant]]:
    """16-bit scales come in pairs, and so leave what follows them aligned."""
    assert isinstance(model, ModuleModel)
    cached = {tensor.name for tensor in key_projections(model)} if request.kv_cache else set()
    scales = request.activation_scales

    def constants(decision: Decision) -> Iterator[Constant]:
        codec, name = decision.codec, decision.tensor.name
        module, kind = (
            name.removesuffix(".weight"),
            isinstance(codec, CompressedCodec) and codec.kind,
        )
        if kind == "int":
            yield Constant(f"{name}_shape", "I64", (2,), struct.pack("<2q", *decision.tensor.shape))
        ending, dtype = ("global_scale", "F32") if kind == "nvfp4" else ("scale", decision.dtype)
        if codec.has_global_scale:
            yield _scale(f"{name}_{ending}", dtype, request.global_scales.get(name, _UNMEASURED))
        if codec.has_input_scale:
            yield _scale(f"{module}.input_{ending}", dtype, scales.inputs.get(name, _UNMEASURED))
        if name in cached:
            attention, both = module.rpartition(".")[0], scales.caches.get(name, (_UNMEASURED,) * 2)
            for letter, scale in zip("kv", both, strict=True):
                yield _scale(f"{attention}.{letter}_scale", decision.tensor.dtype, scale)

    return constants


def _scale(name: str, dtype: str, value: float) -> Constant:
    return Constant(name, dtype, (1,), narrow(np.array([value], np.float32), dtype).tobytes())
