"""llama-quantize's --tensor-type and its files: REGEX=TYPE, of which the first match wins."""

import re
from collections.abc import Sequence

from streamq.codecs.ggml import GGML_CODECS
from streamq.recipes.limits import check_rule_count, checked
from streamq.recipes.recipe import BadRecipeError, Recipe, Rule

DIALECT = "tensor-type"
TYPE_OPTIONS = "llama-quantize option"
_SAMPLE = 10_000
_COMMENT = re.compile(r"(?<!\S)#.*")
# C++ has these in its regexes, and Python has not.
_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "a-z", "[:lower:]": "a-z", "[:alnum:]": "a-z0-9"}
_OTHER_CLASS = re.compile(r"\[:[a-z]+:\]")
_ENTRY = re.compile(r"[^=]+=[A-Za-z]\w*")
_TOML_KEYS = ("default=", "to=", "version=")
# What surrounds the entries in a list, or in a command.
_SEPARATOR = re.compile(r"""(=\w++["']?)[,;]|(?<!\S)(?:--tensor-type[= ]|\\(?!\S))""")


def recognizes(text: str) -> bool:
    entries = entries_of(_COMMENT.sub("", text).lstrip()[:_SAMPLE])
    is_mostly = 2 * sum(bool(_ENTRY.fullmatch(entry)) for entry in entries) > len(entries)
    # TOML without its quotes looks much the same.
    is_toml = "[[rule]]" in entries or all(entry.startswith(_TOML_KEYS) for entry in entries)
    return is_mostly and not is_toml


def entries_of(text: str) -> list[str]:
    line = " ".join(_COMMENT.sub("", text).split()).replace(" =", "=").replace("= ", "=")
    words = _SEPARATOR.sub(r"\1 ", line).split()
    return [w[1:-1] if w[0] == w[-1] and w[0] in "\"'" else w for w in words]


def read(entries: Sequence[str]) -> Recipe:
    check_rule_count(len(entries))
    rules = tuple(map(_rule, entries))
    if not rules:
        raise BadRecipeError("it has no REGEX=TYPE. Add one, such as attn_v=Q6_K")
    return checked(Recipe(DIALECT, rules[::-1], target="gguf"))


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
    regex = pattern.strip().lower()
    for name, members in _CLASSES.items():
        regex = regex.replace(name, members)
    if other := _OTHER_CLASS.search(regex):
        raise BadRecipeError(f"streamq does not read {other[0]:.40}. List its characters")
    return Rule(_codec(kind), regex=regex)


def _codec(kind: str) -> str:
    if (codec := GGML_CODECS.get(kind.strip().upper())) is None:
        raise BadRecipeError(
            f"{kind!r:.40} is not a type that streamq writes. Use one of {', '.join(GGML_CODECS)}"
        )
    return codec.name
