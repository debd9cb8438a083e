"""What runtimes do with particular model types: the keys of the quirks.toml files.

Each family's folder has its own model types, and the file beside this one has those without a
folder. All the files add up. A list holds model types, unless its comment says otherwise.
"""

import functools
import tomllib
from typing import Any, Literal

import msgspec

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.families.registry import FOLDER
from streamq.models.config import text_model

SHIFTED_MARK = "jang_norms_pre_shifted"
_TIED = "tie_word_embeddings"


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class TransformersQuirks(_Table):
    """Of version 5.27, mostly from its conversion mapping."""

    tied_by_default: list[str]  # Version 4 leaves tie_word_embeddings out of their configs.
    transposed_experts: list[str]  # Beginnings of types whose fused experts are [in, out].
    merged_experts: list[str]  # It reads them one by one, and decodes them into one tensor.
    numbered_experts: list[str]  # The same, and their matrices are called w1, w2 and w3.
    separate_experts: list[str]  # Each gets linear layers of its own in a quantized model.
    fused_experts_only: list[str]  # It would fill them at random if they came one by one.
    renamed_layers: list[str]  # Its linear layers have other names than the checkpoint's.
    split_layers: list[str]  # It cuts one stored matrix into several linear layers.
    joined_layers: list[str]  # It joins tensors on loading, and fails to in a quantized model.
    needs_weight: list[str]  # It asks linear layers for their `weight`; packed ones have none.
    float32_positions: list[str]  # In a quantized model they stay so, whatever the dtype.
    uneven_attention: list[str]  # Heads differ by layer, so it cannot quantize their cache.
    failing_wrappers: list[str]  # It can fail to convert their quantized weights.

    def merges_experts(self, model_type: str) -> bool:
        return model_type in self.merged_experts or model_type in self.numbered_experts


class AutoRoundQuirks(_Table):
    unfused_experts: list[str]  # It loads them one by one, as it does those transformers merges.
    fused_experts_only: list[str]
    unknown_linear_layers: list[str]  # It does not take them for linear layers.
    moved_wrappers: list[str]  # transformers moves their text model to a prefix that it misses.
    grouped_layers: list[str]  # Endings of the names of weights in a subclass of Linear.


class Unquantized(_Table):
    pattern: str
    reason: str  # What mlx-lm does to these tensors on loading, rightly only if they are plain.


class MlxQuirks(_Table):
    """Where a model of mlx-lm 0.32 collides with generic rules.

    A `sanitize` that only drops tensors, stacks experts or turns convolutions needs no entry.
    """

    refused: dict[str, str]  # With the reason.
    unquantized: dict[str, Unquantized]
    other_names: dict[str, str]  # The model_type under which it computes the same.
    window_excludes_query: dict[str, str]  # The key that counts one token more in mlx-lm.
    rope_by_layer_type: list[str]  # It takes their rope_parameters as they are.
    sliding_theta: dict[str, str]  # The key of that theta, where it scales only the full layers.
    sliding_period: dict[str, str]  # The key that it reads in place of layer_types.
    unscaled_rope: list[str]  # It ignores their rope_scaling,
    whole_head_rope: list[str]  # or their partial_rotary_factor.
    # These three give the fields of `MlxLimits` to model types without a family.
    folded_rope: list[str]
    rope_kinds: dict[str, list[str]]
    windows: dict[str, Literal["none", "listed"]]


class JangQuirks(_Table):
    shifted_norms: list[str]  # Its loader adds 1 to their norms.
    family_names: dict[str, str]  # Where its name for a family is not the model type.


class LlamaCppQuirks(_Table):
    # From a family to the weight whose columns its converter reorders.
    reordered_columns: dict[str, str]


class VllmQuirks(_Table):
    fused_layers: list[list[str]]  # The names of sibling modules that it joins, in any model.
    # By model type, and under "any": modules that it builds or uses only unquantized. These
    # patterns go into configs as they are, so they cover every runtime's names for a module.
    plain_layers: dict[str, list[str]]
    module_names: dict[str, str]  # Its own for a module, or for the joined one that it begins.
    plain_head: list[str]
    separate_experts: list[str]  # It loads them one by one, though transformers does not.
    spelled_out_experts: list[str]  # It takes gate_proj for their w1, and so on.
    fused_experts_only: list[str]
    without_fp4_experts: dict[str, dict[str, str]]  # The keys to set unless they are 4-bit floats.


class Quirks(_Table):
    transformers: TransformersQuirks
    auto_round: AutoRoundQuirks
    mlx: MlxQuirks
    jang: JangQuirks
    llama_cpp: LlamaCppQuirks
    vllm: VllmQuirks


@functools.cache
def quirks() -> Quirks:
    tables: dict[str, dict[str, Any]] = {}
    for path in (FOLDER / "quirks.toml", *sorted(FOLDER.glob("*/quirks.toml"))):
        for runtime, own in tomllib.loads(path.read_text(encoding="utf-8")).items():
            table = tables.setdefault(runtime, {})
            for key, value in own.items():
                known = table.get(key, type(value)())
                table[key] = known | value if isinstance(value, dict) else known + value
    return msgspec.convert(tables, Quirks)


def has_tied_head(config: dict[str, Any]) -> bool:
    """Whether transformers ties the model's head to its embedding."""
    levels = config, text_model(config)
    if any(_TIED in level for level in levels):
        return any(level.get(_TIED) for level in levels)
    return any(level.get("model_type") in quirks().transformers.tied_by_default for level in levels)


def jang_shifts_norms(config: dict[str, Any]) -> bool:
    """Whether JANG's loader adds 1 to the norms of a folder with this config.json."""
    model_type = text_model(config).get("model_type")
    return not config.get(SHIFTED_MARK) and model_type in quirks().jang.shifted_norms


def has_unshifted_norms(checkpoint: Checkpoint) -> bool:
    return checkpoint.jang_config is not None and jang_shifts_norms(checkpoint.config or {})
