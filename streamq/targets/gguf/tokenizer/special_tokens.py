"""Which tokens begin and end a text, and whether the tokenizer adds them itself."""

from typing import Any

from streamq.containers.gguf_values import Value, boolean, i32s, u32
from streamq.errors import InputError
from streamq.targets.gguf.tokenizer.files import TokenizerFiles
from streamq.targets.gguf.tokenizer.vocabulary import Vocabulary

SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_KEYS = {
    "bos": "bos",
    "eos": "eos",
    "eot": "eot",
    "eom": "eom",
    "unk": "unknown",
    "sep": "seperator",  # As llama.cpp spells it.
    "pad": "padding",
    "mask": "mask",
}
# llama.cpp stops at these whatever the file says.
_STOPS_BY_NAME = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "[EOT]",
    "[EOS]",
}
# These classes add BOS and EOS as tokenizer_config.json says, even beside a tokenizer.json.
_CONFIGURED_CLASSES = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")


def special_metadata(
    vocabulary: Vocabulary, files: TokenizerFiles, config: dict[str, Any]
) -> dict[str, Value]:
    by_text = vocabulary.ids()
    ids = dict(vocabulary.default_ids)
    listed = {role: _listed(role, config, len(by_text), files) for role in ("bos", "eos", "pad")}
    ids |= {role: found[0] for role, found in listed.items() if found}
    for role, text in files.special_names.items():
        if text in by_text:
            ids[role] = by_text[text]
        else:
            files.warnings.append(f"The {role}_token {text!r} is not in the vocabulary.")

    stops = [ids["eos"], *listed["eos"]] if "eos" in ids else []
    metadata = {
        f"tokenizer.ggml.add_{role}_token": boolean(_adds(role, ids, vocabulary, files))
        for role in ("bos", "eos")
    }
    _place_stops(stops, ids, vocabulary, files)
    if isinstance(given := files.generation_config.get("suppress_tokens"), list) and (
        suppressed := [each for each in given if type(each) is int and 0 <= each < len(by_text)]
    ):
        metadata[SUPPRESSED] = i32s(suppressed)
    return metadata | {
        f"tokenizer.ggml.{key}_token_id": u32(ids[role])
        for role, key in _KEYS.items()
        if role in ids
    }


def _listed(role: str, config: dict[str, Any], size: int, files: TokenizerFiles) -> list[int]:
    key = f"{role}_token_id"
    text_config = config.get("text_config")
    found = []
    for file, values in (
        ("config.json", config),
        ("config.json", text_config if isinstance(text_config, dict) else {}),
        ("generation_config.json", files.generation_config),
    ):
        given = values.get(key)
        for token_id in given if isinstance(given, list) else [given]:
            if token_id is None or token_id == -1:  # Both mean that there is none.
                continue
            if type(token_id) is not int:
                raise InputError(
                    f"{files.locate(file)} has {key} = {given!r}. "
                    "Make it a whole number or a list of them."
                )
            if 0 <= token_id < size:
                found.append(token_id)
            else:
                files.warnings.append(
                    f"{files.locate(file)} has {key} {token_id}, which is outside the "
                    f"{size:,} tokens and is left out."
                )
    return found


def _adds(role: str, ids: dict[str, int], vocabulary: Vocabulary, files: TokenizerFiles) -> bool:
    """Also points `ids` at the token that is added, since llama.cpp can add no other."""
    configured: bool | None = getattr(files.config, f"add_{role}_token")
    if vocabulary.model == "gemma4" and role == "bos":
        adds = True  # llama.cpp insists, and the model needs it.
    elif vocabulary.wrapping is not None:
        added = vocabulary.wrapping[role == "eos"]
        adds = len(added) == 1 and added[0] in vocabulary.tokens
        if adds:
            ids[role] = added[0]
        elif added:
            files.warnings.append(
                f"The tokenizer puts the tokens {added} {'before' if role == 'bos' else 'after'} "
                "every text, which llama.cpp cannot do. Write them in the prompt, unless the "
                "chat template does."
            )
    elif vocabulary.file != "tokenizer.json" or (files.config.tokenizer_class or "").startswith(
        _CONFIGURED_CLASSES
    ):
        by_default = role == "bos" and vocabulary.model == "llama" and role in ids
        adds = by_default if configured is None else configured
    else:
        adds = False
    if configured not in (None, adds):
        files.warnings.append(
            f"{files.locate('tokenizer_config.json')} has add_{role}_token = "
            f"{str(configured).lower()}, but the tokenizer does the opposite, as will llama.cpp."
        )
    if adds and role not in ids:
        raise InputError(
            f"The tokenizer in {files.place} adds a {role}_token, but none is named. "
            f"Set {role}_token in tokenizer_config.json."
        )
    return adds


def _place_stops(
    stops: list[int], ids: dict[str, int], vocabulary: Vocabulary, files: TokenizerFiles
) -> None:
    """GGUF has one EOS, but llama.cpp also stops at the ends of a turn and of a message."""
    if "eos" not in ids:
        files.warnings.append(
            f"No file in {files.place} names an EOS token, so llama.cpp may stop at the wrong "
            "one. Set eos_token in tokenizer_config.json."
        )
    others = [
        token_id
        for token_id in dict.fromkeys(stops)
        if token_id != ids["eos"] and vocabulary.tokens[token_id] not in _STOPS_BY_NAME
    ]
    ids.update(zip(("eot", "eom"), others, strict=False))
    if left := [vocabulary.tokens[token_id] for token_id in others[2:]]:
        files.warnings.append(
            f"GGUF has no room for the further EOS tokens {left}. Give them to llama.cpp as "
            "stop strings."
        )
