from streamq.models.respelling import FULL, SLIDING, periodic_layer_types
from streamq.targets.gguf.architectures.sheet import Sheet

_USUAL_PERIOD = 2


def describe(sheet: Sheet) -> None:
    """llama.cpp takes a period here, not a list: full attention in the last layer of each."""
    kinds = sheet.config.values["layer_types"]
    period = [*kinds, FULL].index(FULL) + 1
    if period == 1 or kinds != periodic_layer_types(len(kinds), SLIDING, period):
        raise sheet.refusal("layer_types other than equal runs of sliding layers before a full one")
    if period != _USUAL_PERIOD:
        sheet.put_count("attention.sliding_window_pattern", period)
