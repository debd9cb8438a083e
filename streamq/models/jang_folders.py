"""What a JANG folder means that an MLX folder with the same tensors does not."""

from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.models.config import text_model

SHIFTED_MARK = "jang_norms_pre_shifted"
_ZERO_CENTERED = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")


def loader_shifts_norms(config: dict[str, Any]) -> bool:
    """Whether JANG's loader adds 1 to the norms of a folder with this config.json."""
    return not config.get(SHIFTED_MARK) and text_model(config).get("model_type") in _ZERO_CENTERED


def has_unshifted_norms(checkpoint: Checkpoint) -> bool:
    return checkpoint.jang_config is not None and loader_shifts_norms(checkpoint.config or {})
