"""What an output's config says about it, beyond its weights."""

from collections.abc import Iterator
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.detection import quantization_block
from streamq.models.config import text_model
from streamq.models.gguf_model import GgufModel


def kind_of(output: Checkpoint) -> str:
    if output.gguf_metadata:
        return "GGUF"
    if output.is_mlx:
        return "MLX" if output.jang_config is None else "JANG"
    return str(quantization_block(output.config or {}).get("quant_method", "unquantized"))


def layer_count(output: Checkpoint) -> object:
    if output.gguf_metadata:
        model = GgufModel(output, [], {}, metadata=output.gguf_metadata)
        return model.count("block_count") - model.count("nextn_predict_layers")
    return text_model(output.config or {}).get("num_hidden_layers")


def unsimulated(output: Checkpoint) -> Iterator[str]:
    block = quantization_block(output.config or {})
    tables = (block.get(key) for key in ("config_groups", "extra_config"))
    entries = (entry for table in tables if isinstance(table, dict) for entry in table.values())
    if any(map(_quantizes_activations, (block, *entries))):
        yield "Its runtime also quantizes activations, which is not simulated."
    if block.get("kv_cache_scheme"):
        yield "Its runtime also quantizes the KV cache, which is not simulated."


def _quantizes_activations(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    bits = entry.get("act_bits")
    stated = any(map(entry.get, ("input_activations", "output_activations", "activation_scheme")))
    return stated or (type(bits) is int and bits < 16)
