"""A whole method in one folder: the search, with each column weighted by its own mean square."""

import numpy as np

from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.folder import Span
from streamq.engine.stage import Stage
from streamq.importance.matching import takes_importance
from streamq.methods.method import Method
from streamq.methods.search import with_searches
from streamq.models.weights import read_values
from streamq.planning.rounding import Importance, Rounding, key_of


class ColumnNorms(Stage):
    name = "norms"

    def __init__(self, weights):
        self.weights = {str(number): weight for number, weight in enumerate(weights)}

    def run(self, workspace):
        self.workspace, sums = workspace, []
        meter = workspace.runner.meter("measuring norms", len(self.weights))
        stamps = ascii(workspace.source_files).encode()
        for entry, weight in self.weights.items():
            data = workspace.load(entry)
            if data[-16:] != checksum(data[:-16] + stamps).encode():
                data = np.square(read_values(workspace.source, weight)).mean(0).tobytes()
                data += checksum(data + stamps).encode()
                workspace.check()
                workspace.store(entry, data)
            sums.append(checksum(data[:-16]))
            meter.advance(1)
        workspace.pin(combined_checksum(sums), "whose norms came from other weights.")

    def row(self, entry, matrix):
        span = Span(entry, 0, 4 * self.weights[entry].shape[-1])
        return self.workspace.read(span).view(np.float32).copy


class Norms(Method):
    def serves(self, decision):
        return takes_importance(decision) and len(decision.tensor.weights[0].shape) == 2

    def plan(self, outline, inputs):
        stage = ColumnNorms(
            w for d in outline.decisions if self.serves(d) for w in d.tensor.weights
        )
        entries = {key_of(weight): (entry, 0) for entry, weight in stage.weights.items()}
        rounding = Rounding(outline.settings, Importance(stage, entries), {"the norms": 1})
        return with_searches(rounding, outline.decisions)


METHOD = Norms()
