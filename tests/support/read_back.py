"""Holds an output's decoded weights against its source's."""

import numpy as np

from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.evaluation.outputs import open_output
from streamq.families.recognition import recognize
from streamq.models.weights import read_values


def source_model(source):
    return recognize(read_checkpoint(find_source(source)), None)


def opened(source, output):
    model = source_model(source)
    return model, open_output(output, model)


def assert_near(model, output, tolerance):
    """Each weight, and some of its rows alone."""
    for weight in model.weights:
        expected, found = read_values(model.checkpoint.source.folder, weight), output(weight)
        assert (found.shape, found.dtype) == (weight.shape, np.float32)
        error = np.linalg.norm(found - expected)
        assert error <= tolerance * np.linalg.norm(expected), weight.stored.name
        if found.ndim:
            rows = range(len(found) // 3, len(found) - len(found) // 5)
            np.testing.assert_array_equal(output(weight, rows), found[rows.start : rows.stop])
