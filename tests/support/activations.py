"""Jobs whose outputs have scales that only running the model can give."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np

import streamq
from streamq.api import planner
from streamq.families.recognition import recognize
from streamq.models.weights import read_values

TOKENS = np.random.default_rng(0).integers(3, 120, (3, 24))


def peaks_of(checkpoint, tokens=TOKENS, with_cache=True):
    from streamq.forward.activation_peaks import ActivationPeaks
    from streamq.forward.forward_pass import ForwardPass

    forward, peaks = ForwardPass(recognize(checkpoint, None), tokens), ActivationPeaks()
    values = partial(read_values, checkpoint.source.folder)
    states, calls = forward.start(values)
    for layer in forward.layers:
        with peaks.of_cache(layer) if with_cache else nullcontext():
            forward.advance(layer, values, states, calls, peaks)
    return peaks.found


def quantize_measured(source, output, **options):
    """`streamq.quantize`, with a forward pass where the plan needs one."""
    conversion_of = planner.conversion_of

    def measured(plan):
        work = conversion_of(plan)
        if plan.needs_activations:
            with_cache = bool(plan.settings.kv_cache)
            work.take_activation_peaks(peaks_of(plan.model.checkpoint, TOKENS, with_cache))
        return work

    with mock.patch.object(planner, "conversion_of", measured):
        return streamq.quantize(source, output, **options)
