"""A family as llama.cpp knows it, and the configs that llama.cpp cannot run."""

import json
from typing import Any

import msgspec

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.side_files import CONFIG
from streamq.errors import InputError
from streamq.families.gguf_metadata import Hyperparameters, describe_rope
from streamq.families.matching import NoFamilyError
from streamq.families.registry import family_in, family_names, load_family, read_merged
from streamq.models.attention import binding_window
from streamq.models.config import activation_named, text_model
from streamq.models.family import ModelConfig
from streamq.models.weights import Model, Weight

_MOST_LAYERS, _MOST_EXPERTS = 512, 1024  # llama.cpp aborts beyond these.

Placed = dict[str, list[Weight]]


class Architecture(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of gguf.toml."""

    name: str
    # From the family's weight keys to names, less "blk.N.". Two that share a name are fused.
    tensors: dict[str, str]
    counts: dict[str, str]  # From a metadata key, less the architecture's name, to a config key.
    reals: dict[str, str]
    requires: dict[str, Any]  # Config values that llama.cpp takes for granted.
    rope_scalings: tuple[str, ...]
    paired: tuple[str, ...] = ()  # Weights whose rows are reordered for a rope over adjacent pairs.
    unquantized: tuple[str, ...] = ()  # Matrices that llama.cpp never quantizes, besides routers.
    ignores_window: bool = False
    derives_head_dim: bool = False
    tokenizer: str | None = None  # tokenizer.ggml.model, where the files would not show it.
    partial_rope: bool = False
    reads_yarn_betas: bool = False
    special_tokens: dict[str, str] = {}  # Where the tokenizer's files do not give their roles.
    shifted: tuple[str, ...] = ()  # Norms that need 1 added, beside those that mlx-lm shifts too.
    decays: tuple[str, ...] = ()  # Logarithms that it wants as negated rates.
    tables: tuple[str, ...] = ()  # Of whole numbers, which it wants in 32 bits.
    shapes: dict[str, tuple[str, ...]] = {}  # Where it has the same values in another shape.
    products: dict[str, str] = {}  # From a weight to the one that it wants multiplied into it,
    side_by_side: dict[str, str] = {}  # or whose columns it wants after its own.
    constants: dict[str, str] = {}  # From a short list of whole numbers to the key that holds it.
    is_newer: bool = True  # Than the first release, whose imatrices name these weights by role.
    code: Any = msgspec.field(default=None, name="module")

    def place(self, name: str, key: str, weight: Weight, config: ModelConfig) -> Placed:
        """The tensors that a weight goes into. `name` is the usual one."""
        own = getattr(self.code, "place", None)
        return own(name, key, weight, config) if own else {name: [weight]}


def is_newer(checkpoint: Checkpoint) -> bool:
    """Whether the first release lacked its family, or that family's GGUF layout."""
    family = family_in(checkpoint.config or {})
    if not family or family.name not in family_names("gguf"):
        return False
    return bool(read_merged(family.name, "gguf").get("is_newer", True))


def architecture_of(model: Model) -> Architecture:
    name = model.family_name
    if model.config and name in family_names("gguf") and model.config.family == load_family(name):
        return msgspec.convert(read_merged(name, "gguf"), Architecture)
    refuse_other_family(model.checkpoint)
    raise no_layout(model.checkpoint, "a family from --family")


def refuse_other_family(checkpoint: Checkpoint) -> None:
    """From the config alone, since nothing else about such a model bears on the refusal."""
    config = checkpoint.config or {}
    family, kind = family_in(config), text_model(config).get("model_type")
    if not family or family.name not in family_names("gguf"):
        raise no_layout(checkpoint, f"model_type {config.get('model_type', kind)!r:.60}")


def no_layout(checkpoint: Checkpoint, what: str) -> InputError:
    return NoFamilyError(
        f"{checkpoint.source.folder.locate(CONFIG)}: streamq has no GGUF layout for {what}. "
        "Convert the model with llama.cpp's convert_hf_to_gguf.py and give that file as the "
        "source, or choose another target with --to."
    )


def hyperparameters(
    config: ModelConfig, architecture: Architecture, predictors: int = 0
) -> Hyperparameters:
    """`predictors` counts the blocks of prediction layers that the file is to hold."""
    hparams = Hyperparameters(config, architecture.name, config.layers + predictors)
    hparams.reads_yarn_betas = architecture.reads_yarn_betas
    refuse_unrunnable(config, architecture)
    if architecture.ignores_window and (window := binding_window(config)):
        effect = f"its results can differ from the source's beyond {window:,} tokens"
        hparams.note_ignored("sliding_window", effect)
    for key, setting in architecture.counts.items():
        hparams.put_count(key, config.count(setting))
    for key, setting in architecture.reals.items():
        hparams.put_real(key, config.real(setting, layer=0))
    if predictors:
        hparams.put_count("block_count", hparams.blocks)
        hparams.put_count("nextn_predict_layers", predictors)
    describe_rope(hparams, architecture.rope_scalings, architecture.partial_rope)
    if describe := getattr(architecture.code, "describe", None):
        describe(hparams)
    return hparams


def refuse_unrunnable(config: ModelConfig, architecture: Architecture) -> None:
    found = [
        f"{key} = {json.dumps(value):.60}"
        for key, required in architecture.requires.items()
        if (value := config.values.get(key)) is not None
        and activation_named(value) != activation_named(required)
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
        raise Hyperparameters(config, architecture.name, 0).refusal(" and ".join(found))
