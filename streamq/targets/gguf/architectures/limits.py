"""Settings that llama.cpp has no key for, in any architecture."""

import json

from streamq.targets.gguf.architectures.architecture import Architecture
from streamq.targets.gguf.architectures.sheet import Sheet

_MOST_LAYERS = _MOST_EXPERTS = 512  # It aborts beyond these.
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def refuse_unrunnable(sheet: Sheet, architecture: Architecture) -> None:
    config = sheet.config
    found = [
        f"{key} = {json.dumps(value):.60}"
        for key, required in architecture.requires.items()
        if (value := config.values.get(key)) is not None
        and _SYNONYMS.get(str(value), value) != required
    ]
    heads, head_dim = config.count("num_attention_heads"), config.count("head_dim")
    derived = heads * head_dim == config.count("hidden_size")
    if head_dim % 2 or (architecture.derives_head_dim and not derived):
        found.append(f"head_dim = {head_dim}")
    if config.layers > _MOST_LAYERS:
        found.append(f"more than {_MOST_LAYERS} layers")
    if config.experts > _MOST_EXPERTS:
        found.append(f"more than {_MOST_EXPERTS} experts")
    if found:
        raise sheet.refusal(" and ".join(found))


def note_windows(sheet: Sheet, architecture: Architecture) -> None:
    values = sheet.config.values
    if architecture.ignored_window and values.get(architecture.ignored_window):
        window = values.get("sliding_window", 4096)
        if type(window) is int and window < sheet.config.count("max_position_embeddings"):
            effect = f"its results can differ from the source's beyond {window:,} tokens"
            sheet.note_ignored("sliding_window", effect)
