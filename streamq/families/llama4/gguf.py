from streamq.containers.gguf_values import booleans
from streamq.families.gguf_metadata import Hyperparameters
from streamq.families.llama4.config import ROPE_PERIOD, roped_layers

_EXPERTS_WITHOUT_NORM = 128  # llama.cpp tells by their number whether queries and keys have one.
_FIXED = {
    "attention_chunk_size": 8192,
    "attn_scale": 0.1,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
}


def describe(hparams: Hyperparameters) -> None:
    config, values = hparams.config, hparams.config.values
    if values["no_rope_layers"] != roped_layers(config.layers, ROPE_PERIOD):
        raise hparams.refusal("no_rope_layers other than every fourth")
    if bool(values["use_qk_norm"]) == (config.experts == _EXPERTS_WITHOUT_NORM):
        raise hparams.refusal(f"use_qk_norm = {values['use_qk_norm']} and {config.experts} experts")
    hparams.keys["attention.rope_pattern"] = booleans(map(bool, values["no_rope_layers"]))
    for key in (key for key, fixed in _FIXED.items() if values[key] != fixed):
        hparams.note_ignored(key, "its results can differ from the source's in a long context")
