"""How a sentence-transformers model makes one vector of a text, in llama.cpp's terms."""

from dataclasses import replace
from typing import Any

import msgspec

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.side_files import CONFIG, MODULES
from streamq.containers.gguf_values import Value, u32
from streamq.errors import InputError
from streamq.targets.gguf.tokenizer.files import TokenizerFiles

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_OLDER_SPELLINGS = {"mean_tokens": "mean", "cls_token": "cls"}
# llama.cpp scales an embedding to length 1 unless it is told not to.
_WITHOUT_TRACE = ("Transformer", "Normalize")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")
_CURE = (
    "Convert it with llama.cpp's convert_hf_to_gguf.py, if that knows the model, and give its "
    "output as the source. Or choose another target with --to."
)


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def refuse_other_head(checkpoint: Checkpoint) -> None:
    classes = (checkpoint.config or {}).get("architectures")
    for name in classes if isinstance(classes, list) else []:
        if isinstance(name, str) and name.endswith(_OTHER_HEADS) and _has_scores(checkpoint):
            raise InputError(
                f"{checkpoint.source.folder.locate(CONFIG)} describes a {name!r:.60}, and streamq "
                f"writes no classifier or reranker head to GGUF. {_CURE}"
            )


def _has_scores(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(("score.", "classifier.", "qa_")) for name in checkpoint.tensors)


def without_need_of_head(checkpoint: Checkpoint) -> Checkpoint:
    """An embedder may be saved without its head. To llama.cpp, that is the same as a tied one."""
    config = checkpoint.config or {}
    if MODULES not in checkpoint.side_files or config.get("tie_word_embeddings"):
        return checkpoint
    if any("lm_head" in name for name in checkpoint.tensors):
        return checkpoint
    return replace(checkpoint, config={**config, "tie_word_embeddings": True})


def pooling_keys(files: TokenizerFiles) -> dict[str, Value]:
    """Without the architecture's name. A model that is no embedder has none."""
    if MODULES not in files.names:
        return {}
    modules = [m for m in files.json(MODULES, list[_Module]) if m.kind not in _WITHOUT_TRACE]
    if not modules:
        return {}
    if other := next((m for m in modules if m.kind != "Pooling" or m is not modules[0]), None):
        raise InputError(
            f"{files.locate(MODULES)} has a {other.kind!r:.40} module, which streamq cannot write "
            f"to GGUF, and without which the model gives other results. {_CURE}"
        )
    name = f"{modules[0].path.removeprefix('./').strip('/')}/{CONFIG}"
    if name not in files.names:
        raise InputError(
            f"{files.locate(MODULES)} leaves the pooling to {name!r:.80}, which is missing. "
            "Download or copy that folder too."
        )
    settings = files.json(name, dict[str, Any])
    modes = _modes(settings)
    if len(modes) != 1 or modes[0] not in _POOLING_TYPES:
        raise InputError(
            f"{files.locate(name)} pools by {modes!r:.80}, but llama.cpp takes exactly one of "
            f"{', '.join(_POOLING_TYPES)}. Choose another target with --to."
        )
    if settings.get("include_prompt") is False and modes != ["lasttoken"]:
        files.warnings.append(
            f"llama.cpp ignores include_prompt = false in {files.locate(name)}, so a text with a "
            "prompt gets another vector."
        )
    return {"pooling_type": u32(_POOLING_TYPES[modes[0]])}


def _modes(settings: dict[str, Any]) -> list[str]:
    if named := settings.get("pooling_mode"):
        return [str(mode).lower() for mode in (named if isinstance(named, list) else [named])]
    flags = (key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on)
    on = [key.removeprefix("pooling_mode_") for key in flags]
    if not on and "pooling_mode_mean_tokens" not in settings:
        return ["mean"]  # The default.
    return [_OLDER_SPELLINGS.get(mode, mode) for mode in on]
