"""Reads symmetric integers as affine codes, so that a codec with no bias encodes them anew."""

import dataclasses

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.grouped import SymmetricIntegers
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec


class _AsAffine(SymmetricIntegers, frozen=True):
    def lossless_codec(self, tensor: PackedTensor) -> Codec:
        return CODECS[self.codec]

    def __repr__(self) -> str:
        """A job's identity holds it."""
        return repr(SymmetricIntegers(self.codec, self.zero))


def integers_as_affine(checkpoint: Checkpoint) -> Checkpoint:
    changed = {
        name: replace(tensor, packing=_AsAffine(packing.codec, packing.zero))
        for name, tensor in checkpoint.tensors.items()
        if isinstance(tensor, PackedTensor)
        and isinstance(packing := tensor.packing, SymmetricIntegers)
    }
    if not changed:
        return checkpoint
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | changed)
