from streamq.families.gguf_metadata import Hyperparameters
from streamq.models.config import FULL, SLIDING, periodic_layer_types

_USUAL_PERIOD = 2


def describe(hparams: Hyperparameters) -> None:
    """llama.cpp takes a period here, not a list: full attention in the last layer of each."""
    kinds = hparams.config.values["layer_types"]
    period = [*kinds, FULL].index(FULL) + 1
    if period == 1 or kinds != periodic_layer_types(len(kinds), SLIDING, period):
        raise hparams.refusal(
            "layer_types other than equal runs of sliding layers before a full one"
        )
    if period != _USUAL_PERIOD:
        hparams.put_count("attention.sliding_window_pattern", period)
