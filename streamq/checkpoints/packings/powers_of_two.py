"""Holds a config's claim that float FP8 scales are powers of two against the scales themselves.

DeepSeek-V3.1 and V3.2 make that claim, and it is not true of all their tensors.
"""

import dataclasses

import numpy as np
from msgspec.structs import astuple, replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.fp8_blocks import EXPONENT_DTYPES, Fp8Blocks, exponents_of
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.containers.dtypes import widen
from streamq.containers.folder import WINDOW_BYTES, Span
from streamq.containers.safetensors_file import StoredTensor


class _OtherScales(Fp8Blocks, frozen=True):
    def lossless_codec(self, tensor: PackedTensor) -> None:
        return None

    def __repr__(self) -> str:
        """A job's identity holds it, and jobs that repack nothing do not read the scales."""
        return repr(Fp8Blocks(self.rows, self.columns, self.powers_of_two))


def has_other_scales(tensor: StoredTensor) -> bool:
    return isinstance(tensor, PackedTensor) and isinstance(tensor.packing, _OtherScales)


def with_checked_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Tensors of which the claim is false lose their lossless codec."""
    windows = sorted(
        (Span(scales.file, scales.offset + start, min(WINDOW_BYTES, scales.size - start)), name)
        for name, tensor in checkpoint.tensors.items()
        if isinstance(tensor, PackedTensor)
        and isinstance(tensor.packing, Fp8Blocks)
        and (scales := tensor.parts[1]).dtype not in EXPONENT_DTYPES
        and tensor.packing.lossless_codec(tensor)
        for start in range(0, scales.size, WINDOW_BYTES)
    )
    changed = {}
    found = checkpoint.source.folder.read_each([span for span, _ in windows])
    for (_, name), data in zip(windows, found, strict=True):
        tensor = checkpoint.tensors[name]
        assert isinstance(tensor, PackedTensor) and isinstance(tensor.packing, Fp8Blocks)
        if exponents_of(np.ascontiguousarray(widen(data, tensor.parts[1].dtype))) is None:
            changed[name] = replace(tensor, packing=_OtherScales(*astuple(tensor.packing)))
    if not changed:
        return checkpoint
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | changed)
