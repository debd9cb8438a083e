"""The few values that planning reads, because the config's word on them could stop a job later."""

import math

import numpy as np

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.powers_of_two import with_checked_scales
from streamq.codecs import CODECS
from streamq.containers.dtypes import widen
from streamq.errors import InputError
from streamq.models.weights import Model, Weight
from streamq.planning.settings import Settings
from streamq.targets import TARGETS

_SAMPLED_VALUES = 2**18


def with_true_scales(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """They are read only for a job that may repack FP8 codes, or advise it."""
    target, mxfp8 = TARGETS[settings.to], CODECS["mxfp8"]
    is_held = any(target.holds(codec) and codec.keeps_codes_of(mxfp8) for codec in CODECS.values())
    if is_held and (settings.repack or settings.recipes or settings.bits == 8):
        return with_checked_scales(checkpoint)
    return checkpoint


def refuse_untied_head(model: Model) -> None:
    """By the first and the last rows, where added tokens are. The job compares all the others."""
    folder = model.checkpoint.source.folder
    for weight in model.weights:
        if weight.twin and not all(_equals_twin(model, weight, run) for run in _ends(weight)):
            raise InputError(
                f"{folder.locate(weight.twin.file)}: {weight.twin.name} differs from "
                f"{weight.stored.name}, but the config ties them. Set tie_word_embeddings to false "
                "in config.json to keep both."
            )


def _ends(weight: Weight) -> list[range]:
    size, width = math.prod(weight.shape), max(1, math.prod(weight.shape[1:]))
    count = min(size, max(1, _SAMPLED_VALUES // width) * width)
    return [range(count), range(size - count, size)] if size else []


def _equals_twin(model: Model, weight: Weight, run: range) -> bool:
    read = model.checkpoint.source.folder.read
    ours, theirs = (
        widen(cut.values(list(map(read, cut.spans()))), cut.stored.dtype)
        for cut in weight.cuts(run)
    )
    # The job reports or replaces what is not finite.
    return not ((ours != theirs) & np.isfinite(ours) & np.isfinite(theirs)).any()
