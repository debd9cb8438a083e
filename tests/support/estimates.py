from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.engine.estimate import estimate_importance
from streamq.families.recognition import recognize


def recognized(folder):
    return recognize(read_checkpoint(find_source(folder)), None)


def estimated(model, folder=None, threads=1, on_layer=lambda done, total: None):
    return estimate_importance(model, folder, "work/estimate", threads, on_layer)
