"""transformers' model for a checkpoint, with no weights: its parameters are on the meta device."""

import importlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

from streamq.errors import InputError
from streamq.families.registry import family_names
from streamq.models.config import text_model
from streamq.models.weights import Model

# With these, a config could name code to fetch and run, or ask for outputs that we do not keep.
_IGNORED_KEYS = (
    "_attn_",
    "_experts_",
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "quantization_config",
    "return_dict",
)


@dataclass(frozen=True)
class Skeleton:
    whole: Any  # The causal language model, or the decoder where transformers has none.
    decoder: nn.Module
    layers: nn.ModuleList
    head: nn.Module | None


def cannot_run(model: Model, cause: str) -> InputError:
    return InputError(
        f"{model.checkpoint.source.locate()} cannot be run by transformers {__version__}: {cause}. "
        "A later transformers may run it; `streamq quantize` needs no forward pass."
    )


def build_skeleton(model: Model) -> Skeleton:
    assert model.config
    try:
        config = _config(model)
        kind = _model_class(model, config)
        attention = "sdpa" if kind._supports_sdpa else "eager"
        with torch.device("meta"):
            whole = kind._from_config(config, attn_implementation=attention, dtype=torch.float32)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Its checks of a config raise errors of many kinds.
        raise cannot_run(model, f"it refuses the config ({error!s:.300})") from error
    whole.eval().requires_grad_(False)
    _compute_buffers(model, whole)
    decoder = whole.base_model
    lists = (child for child in decoder.children() if isinstance(child, nn.ModuleList))
    layers = next((each for each in lists if len(each) == model.config.layers), None)
    if layers is None:
        raise cannot_run(model, f"{kind.__name__} has no list of {model.config.layers} layers")
    return Skeleton(whole, decoder, layers, whole.get_output_embeddings())


def _config(model: Model) -> Any:
    values = json.loads(
        json.dumps(text_model(model.checkpoint.config or {})), object_hook=_untagged
    )
    given = values.pop("model_type", None)
    known = [n for n in (given, model.family_name) if isinstance(n, str) and n in CONFIG_MAPPING]
    if not known:
        raise cannot_run(
            model,
            f"it has no model_type {given!r:.60}, and streamq never runs a checkpoint's own code",
        )
    kept = {key: value for key, value in values.items() if not key.startswith(_IGNORED_KEYS)}
    config = CONFIG_MAPPING[known[0]](**kept)
    if config.get_text_config() is not config:  # The keys are those of a wrapper's text model.
        config = type(config.get_text_config())(**kept)
    return config


def _untagged(value: dict[str, Any]) -> Any:
    """transformers saves an infinity as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _model_class(model: Model, config: Any) -> Any:
    kind = type(config)
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    # Only a multimodal wrapper has a head. In the families that we know, it is a plain product.
    if model.family_name in family_names():
        module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
        return getattr(module, kind.__name__.removesuffix("Config") + "Model")
    raise cannot_run(model, f"it has no causal language model for {kind.__name__}")


def _compute_buffers(model: Model, whole: Any) -> None:
    """Those that no checkpoint holds, such as a rope's frequencies."""
    for path, module in whole.named_modules():
        names = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
        for name in names:
            like = module._buffers[name]
            unset = torch.nan if like.is_floating_point() else 0
            module._buffers[name] = torch.full(like.shape, unset, dtype=like.dtype)
        if names:
            whole._init_weights(module)
        for name in names:
            if module._buffers[name].isnan().any():
                raise cannot_run(model, f"it does not compute {path}.{name}")
