from streamq.containers.gguf_values import booleans
from streamq.families.deepseek_v3 import gguf as deepseek_v3
from streamq.families.gguf_metadata import Hyperparameters


def describe(hparams: Hyperparameters) -> None:
    deepseek_v3.describe(hparams)
    layers = map(hparams.config.at, range(hparams.config.layers))
    hparams.keys["attention.indexer.types"] = booleans(at.values["indexed"] for at in layers)
