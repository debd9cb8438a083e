"""llama-quantize's --tensor-type and its files: REGEX=TYPE, of which the first match wins."""

import re
import warnings
from collections.abc import Iterable

from streamq.codecs.ggml import GGML_CODECS
from streamq.recipes.recipe import BadRecipeError, Recipe, Rule

DIALECT = "tensor-type"
TYPE_OPTIONS = "llama-quantize option"
_SAMPLE = 10_000
_COMMENT = re.compile(r"(?<!\S)#.*")
# C++ has these in its regexes, and Python has not.
_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "a-z", "[:lower:]": "a-z", "[:alnum:]": "a-z0-9"}
_ENTRY = re.compile(r"[^=]+=[A-Za-z]\w*")


def recognizes(text: str) -> bool:
    entries = entries_of(text[:_SAMPLE])
    return 2 * sum(bool(_ENTRY.fullmatch(entry)) for entry in entries) > len(entries)


def entries_of(text: str) -> list[str]:
    return _COMMENT.sub("", text).split()


def read(entries: Iterable[str]) -> Recipe:
    rules = tuple(map(_rule, entries))
    if not rules:
        raise BadRecipeError("it has no REGEX=TYPE. Add one, such as attn_v=Q6_K")
    return Recipe(DIALECT, rules[::-1], target="gguf")


def type_options(output: str | None, embedding: str | None) -> Recipe:
    """--output-tensor-type and --token-embedding-type. For a tied embedding, the second wins."""
    rules = [] if output is None else [Rule(_codec(output), is_output=True)]
    if embedding is not None:
        rules.append(Rule(_codec(embedding), regex=r"^(per_layer_)?token_embd\.weight$"))
    return Recipe(TYPE_OPTIONS, tuple(rules), target="gguf")


def _rule(entry: str) -> Rule:
    pattern, equals, kind = entry.partition("=")
    if not pattern or not equals:
        raise BadRecipeError(f"{entry!r:.80} is not REGEX=TYPE, such as attn_v=Q6_K. Mend it")
    regex = pattern.lower()
    for name, members in _CLASSES.items():
        regex = regex.replace(name, members)
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(regex)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise BadRecipeError(f"{pattern!r:.80} is not a regex ({error}). Mend it") from None
    return Rule(_codec(kind), regex=regex)


def _codec(kind: str) -> str:
    if (codec := GGML_CODECS.get(kind.strip().upper())) is None:
        raise BadRecipeError(
            f"{kind!r:.40} is not a type that streamq writes. Use one of {', '.join(GGML_CODECS)}"
        )
    return codec.name
