"""The streaming pass on a folder, for comparing with a whole model."""

from functools import partial

import numpy as np
from oracles import torch

from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.families.recognition import recognize
from streamq.forward.forward_pass import ForwardPass
from streamq.models.weights import read_values


def opened(folder):
    model = recognize(read_checkpoint(find_source(folder)), None)
    return model, partial(read_values, model.checkpoint.source.folder)


def some_tokens(sequences=3, length=24):
    return np.random.default_rng(0).integers(2, 200, (sequences, length))


def streamed_logits(folder, tokens):
    model, values = opened(folder)
    runner = ForwardPass(model, tokens, largest_batch=2)
    inputs = torch.cat(list(runner.head_inputs(values))).flatten(0, 1)
    slices = [runner.ends.logits(inputs, head) for _, head in runner.ends.head_slices(values)]
    return torch.cat(slices, dim=1).unflatten(0, tokens.shape).numpy()
