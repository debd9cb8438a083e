"""Chooses the family by which a checkpoint is read, and tells a whole model from a part of one."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint, bad_files, with_sibling_shards
from streamq.checkpoints.packings.detection import refuse_integer_weights
from streamq.checkpoints.side_files import CONFIG
from streamq.checkpoints.source import why_absent
from streamq.errors import InputError
from streamq.families.generic import read_generic
from streamq.families.leftovers import without_leftovers
from streamq.families.matching import match_family
from streamq.families.model_types import config_in
from streamq.families.registry import family_in
from streamq.families.runnable import refuse_unrunnable
from streamq.families.user_family import parse_family
from streamq.models.family import ModelConfig
from streamq.models.roles import TOWER, Role, number_in
from streamq.models.weights import Model

_ADAPTER_CONFIG = "adapter_config.json"
_EMBEDDING = "model.embed_tokens.weight"
_NOT_A_LAYER = re.compile(rf"{TOWER}|(model\.)?mtp[._]")


def recognize(checkpoint: Checkpoint, family_text: str | None, target: str | None = None) -> Model:
    """By the user's family, a known one, or generic rules. `target` may keep prediction layers."""
    checkpoint = without_leftovers(checkpoint)
    given = required_config(checkpoint)
    try:
        if family_text is not None:
            return _by_users_family(checkpoint, given, family_text, target)
        return _by_model_type(checkpoint, given, target)
    except InputError:
        refuse_single_shard(checkpoint)  # Only now: one shard may hold all of the text model.
        raise


def _by_model_type(checkpoint: Checkpoint, given: dict[str, Any], target: str | None) -> Model:
    path = checkpoint.source.folder.locate(CONFIG)
    family = family_in(given)
    if family is None or (family.was_generic and checkpoint.has_first_families):
        return read_generic(checkpoint, path)
    try:
        given = _with_wrappers_head(given, checkpoint) if family.was_generic else given
        return _matched(checkpoint, config_in(given, path, family), target)
    except InputError as error:
        if not family.was_generic or target == "gguf":
            raise
        # Those rules take more than the family does, and wrote MLX folders in their own layout.
        with suppress(InputError):
            return read_generic(checkpoint, path, misfit=str(error))
        raise


def _with_wrappers_head(given: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """transformers saves a text_config that ties the head even where the wrapper holds its own."""
    text, key = given.get("text_config"), "tie_word_embeddings"
    has_head = any(name.endswith("lm_head.weight") for name in checkpoint.tensors)
    if isinstance(text, dict) and given.get(key) is False and has_head:
        return given | {"text_config": text | {key: False}}
    return given


def _matched(checkpoint: Checkpoint, config: ModelConfig, target: str | None) -> Model:
    keeps_prediction = target in config.family.prediction_for
    try:
        return match_family(checkpoint, config, keeps_prediction)
    except InputError:
        if not keeps_prediction or target == "jang":
            raise
    model = match_family(checkpoint, config)  # Pruning and merging often leave those layers behind.
    note = "The prediction layers are incomplete or do not fit the config, so they are dropped."
    return replace(model, notes=(*model.notes, note))


def _by_users_family(
    checkpoint: Checkpoint, given: dict[str, Any], family_text: str, target: str | None
) -> Model:
    family = parse_family(family_text, "--family")
    config = config_in(given, checkpoint.source.folder.locate(CONFIG), family)
    model = _matched(checkpoint, config, target)
    _refuse_hollow(model, config.layers)
    _refuse_partial_use(model)
    note = "The family comes from --family, so streamq has not tested it in a runtime."
    return replace(model, notes=(*model.notes, note))


def _refuse_hollow(model: Model, layers: int) -> None:
    kept = {weight.layer for weight in model.weights}
    absent = next((f"weight of layer {n}" for n in range(layers) if n not in kept), None)
    if not any(weight.spec.role is Role.EMBEDDING for weight in model.weights):
        absent = "embedding"
    if absent:
        raise InputError(
            f"--family: it keeps no {absent} from {model.checkpoint.source.locate()}. "
            "Check its weights, and what it drops."
        )


def _refuse_partial_use(model: Model) -> None:
    used: Counter[str] = Counter()
    regions = Counter((weight.stored.name, weight.start) for weight in model.weights)
    for weight in model.weights:
        used[weight.stored.name] += math.prod(weight.shape)
    for weight in model.weights:
        stored = weight.stored
        if used[stored.name] != math.prod(stored.shape) or regions[stored.name, weight.start] > 1:
            raise InputError(
                f"--family: its weights do not use each value of {stored.name} exactly once. "
                "Check their names and halves."
            )


def refuse_non_model(checkpoint: Checkpoint) -> None:
    """What only `--to safetensors` takes, as any tensors."""
    if checkpoint.side_faults:
        raise bad_files(checkpoint.source, checkpoint.side_faults)
    refuse_integer_weights(checkpoint.tensors, checkpoint.source.locate())
    if checkpoint.config is not None:
        refuse_unrunnable(checkpoint.config, checkpoint.source.folder.locate(CONFIG))


def required_config(checkpoint: Checkpoint) -> dict[str, Any]:
    refuse_non_model(checkpoint)
    if checkpoint.config is None:
        raise InputError(
            f"{_no_config(checkpoint)}. This target needs one: put the model's config and "
            "tokenizer files there, or use `--to safetensors`."
        )
    return checkpoint.config


def _no_config(checkpoint: Checkpoint) -> str:
    names = [*checkpoint.ignored_files, *checkpoint.side_files]
    cause = why_absent(CONFIG, None, names)
    return f"{checkpoint.source.locate()} has no {CONFIG} beside its weights: {cause}"


def refuse_single_shard(checkpoint: Checkpoint) -> None:
    if cause := _single_shard(checkpoint):
        raise InputError(cause) from None


def _single_shard(checkpoint: Checkpoint) -> str | None:
    source = checkpoint.source
    if not source.only_file or (count := len(with_sibling_shards({source.only_file}))) == 1:
        return None
    return (
        f"{source.locate()} is one of {count:,} shards, and so only a part of the model. Give its "
        "folder."
    )


def shortfalls(checkpoint: Checkpoint) -> Iterator[str]:
    """For targets that take tensors as they come, and whose runtime fills gaps at random."""
    if checkpoint.config is None:
        yield f"{_no_config(checkpoint)}. transformers needs one in the output."
    elif cause := _single_shard(checkpoint) or _short_layer(checkpoint, checkpoint.config):
        yield cause
    elif _lacks_head(checkpoint, checkpoint.config):
        yield (
            f"{checkpoint.source.locate()} has no lm_head, and its {CONFIG} does not tie one to "
            "the embedding, so a runtime would fail or fill it at random. Save the whole model."
        )
    if _ADAPTER_CONFIG in checkpoint.side_files:
        yield (
            f"{_ADAPTER_CONFIG} is copied without its adapter, and with PEFT installed, "
            "transformers would look for that. Merge the adapter first, or remove this file."
        )


def _lacks_head(checkpoint: Checkpoint, given: dict[str, Any]) -> bool:
    names = checkpoint.tensors
    is_untied = given.get("tie_word_embeddings") is False
    is_decoder = "ForCausalLM" in str(given.get("architectures")) and _EMBEDDING in names
    return is_decoder and is_untied and not any("head" in name for name in names)


def _short_layer(checkpoint: Checkpoint, given: dict[str, Any]) -> str | None:
    """By sizes alone, since transformers reads more spellings of a family than streamq does."""
    if (family := family_in(given)) is None:
        return None
    held: Counter[int | None] = Counter()
    for name, stored in checkpoint.tensors.items():
        if not _NOT_A_LAYER.match(name):
            held[number_in(name)] += math.prod(stored.shape)
    with suppress(InputError):  # These targets copy the config, and leave it to the runtime.
        config = config_in(given, CONFIG, family)
        for layer in range(config.layers):
            if held[layer] < (implied := _values_in(config, layer)):
                return (
                    f"Layer {layer} of {checkpoint.source.locate()} holds {held[layer]:,} of the "
                    f"{implied:,} values that its {CONFIG} implies, so transformers would fail or "
                    "fill the rest at random. Check that both come from the same model."
                )
    return None


def _values_in(config: ModelConfig, layer: int) -> int:
    return sum(
        math.prod(config.shape_of(spec, layer)) * (config.experts if spec.per_expert else 1)
        for spec in config.specs.values()
        if spec.per_layer and not spec.optional and config.has_weight(spec, layer)
    )
