"""TOML and JSON as people write them, within limits, and with errors that show the place."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Callable
from typing import Any

DEEPEST = 100
_LONGEST_WORD = 1000
_NESTED = f"it nests deeper than {DEEPEST} levels"
# Each may lack its end, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
TOML_STRING_OR_COMMENT = (
    rf'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{{0,5}}|{_STRING}|'
    r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*"
)
JSON_COMMENT = r"(?://|#).*|/\*(?:[^*]|\*(?!/))*+(?:\*/)?"
_NOT_JSON = rf"({_STRING})|'((?:[^'\\\n]|\\.)*+)'?|{JSON_COMMENT}|\b(True|False|None)\b"
_LAST_COMMA = rf"({_STRING})|,(?=\s*+[\]}}])"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class BadTextError(Exception):
    """Its message is the cause."""


def load_toml(text: str) -> dict[str, Any]:
    # tomllib's time and memory grow as the square of a dotted key's length.
    bare = re.sub(TOML_STRING_OR_COMMENT, "", text)
    if re.search(rf"(?:\.[^.=,\n]*+){{{DEEPEST}}}", bare):
        raise BadTextError(_NESTED)
    if re.search(rf"\b\w{{{_LONGEST_WORD}}}", bare):
        raise BadTextError(f"it has a number or a key of {_LONGEST_WORD:,} characters or more")
    try:
        return _shallow(tomllib.loads(text))
    except RecursionError:
        raise BadTextError(_NESTED) from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+), column (\d+)\)$", str(error))
        near = _excerpt(text, int(place[1]), int(place[2])) if place else ""
        cause = str(error).replace("Cannot overwrite a value", "A key is given twice")
        raise BadTextError(f"it is not valid TOML: {cause:.200}{near}") from None


def load_json(text: str, as_object: Callable[[list[tuple[str, Any]]], Any]) -> dict[str, Any]:
    """An object, or the members of one. It may have comments, last commas and Python's words."""
    try:
        try:
            content = _loads(text, as_object)
        except json.JSONDecodeError:
            text = re.sub(_NOT_JSON, _as_json, text)
            content = _loads(re.sub(_LAST_COMMA, lambda m: m[1] or " ", text), as_object)
        if re.search(r"\\u[dD]", text):
            json.dumps(content, ensure_ascii=False).encode()
    except RecursionError:
        raise BadTextError(_NESTED) from None
    except json.JSONDecodeError as error:
        near = _excerpt(text, error.lineno, error.colno)
        is_cut = error.pos >= len(error.doc.rstrip()) or "Unterminated" in error.msg
        cause = "It ends too soon" if is_cut else error.msg.removesuffix(" at")
        raise BadTextError(
            f"it is not valid JSON: {cause} (at line {error.lineno}){near}"
        ) from None
    except UnicodeEncodeError:
        raise BadTextError("it has a \\u escape that is half of a character") from None
    except ValueError:
        raise BadTextError("it has a number of thousands of digits") from None
    return _shallow(content)


def _loads(text: str, as_object: Callable[[list[tuple[str, Any]]], Any]) -> dict[str, Any]:
    # A block that was cut out of a config often comes with its key, and with a comma.
    text = text.rstrip().removesuffix(",")
    whole = text if text.lstrip().startswith("{") else f"{{{text}}}"
    content: dict[str, Any] = json.loads(whole, parse_constant=str, object_pairs_hook=as_object)
    return content


def _as_json(found: re.Match[str]) -> str:
    string, single_quoted, word = found.groups()
    if single_quoted is not None:
        return '"' + single_quoted.replace("\\'", "'").replace('"', '\\"') + '"'
    return string or _PYTHON_WORDS.get(word) or " " + "\n" * found[0].count("\n")


def _shallow(content: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [content]
    for _ in range(DEEPEST):
        level = [
            value
            for each in level
            for value in (each.values() if type(each) is dict else each)
            if type(value) is dict or type(value) is list
        ]
    if level:
        raise BadTextError(_NESTED)
    return content


def _excerpt(text: str, line: int, column: int) -> str:
    near = text.split("\n", line)[line - 1][max(column - 41, 0) : column + 40].strip()
    odd = next((unicodedata.name(c, "") for c in near if not c.isascii()), "")
    return f", near {near!r}" * bool(near) + f", which has a {odd.lower()}" * bool(odd)
