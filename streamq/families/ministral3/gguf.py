from streamq.families.gguf_metadata import Hyperparameters
from streamq.models.rope import ORIGINAL


def describe(hparams: Hyperparameters) -> None:
    """Its queries grow with the logarithm of the position, counted in original contexts."""
    config = hparams.config
    rope = config.values["rope_scaling"] or config.values.get("rope_parameters") or {}
    if beta := config.real("llama_4_scaling_beta", rope, 0):
        hparams.put_real("attention.temperature_scale", beta)
        hparams.put_count("rope.scaling.original_context_length", int(config.real(ORIGINAL, rope)))
