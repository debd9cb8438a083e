"""Symmetric integers as the first release read them: as affine codes and no more.

It encoded them anew for a codec that has no bias. Its jobs resume, and are repaired, that way.
"""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.grouped import SymmetricIntegers
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec

MOVES_INTEGERS = "the repacking of integers"  # In the identity of a job that does otherwise.


class _AsAffine(SymmetricIntegers, frozen=True):
    def lossless_codec(self, tensor: PackedTensor) -> Codec:
        return CODECS[self.codec]

    def __repr__(self) -> str:
        """A job's identity holds it."""
        return repr(SymmetricIntegers(self.codec, self.zero))


def _symmetric(checkpoint: Checkpoint) -> Iterator[tuple[str, PackedTensor, SymmetricIntegers]]:
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor, PackedTensor) and isinstance(tensor.packing, SymmetricIntegers):
            yield name, tensor, tensor.packing


def has_symmetric_integers(checkpoint: Checkpoint) -> bool:
    return any(_symmetric(checkpoint))


def integers_as_affine(checkpoint: Checkpoint) -> Checkpoint:
    changed = {
        name: replace(tensor, packing=_AsAffine(packing.codec, packing.zero))
        for name, tensor, packing in _symmetric(checkpoint)
    }
    if not changed:
        return checkpoint
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | changed)
