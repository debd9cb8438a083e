"""TOML and JSON as people write them, within limits, and with errors that show the place."""

import re
import tomllib
import unicodedata
from collections.abc import Callable
from typing import Any

from streamq.containers.limits import nesting

DEEPEST = 100
_LONGEST_WORD = 1000
_NESTED = f"it nests deeper than {DEEPEST} levels"
# Each may lack its end, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
TOML_STRING_OR_COMMENT = (
    rf'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{{0,5}}|{_STRING}|'
    r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*"
)
_C_COMMENT = r"//.*|/\*(?:[^*]|\*(?!/))*+(?:\*/)?"
BEFORE_JSON = rf"(?:\s++|#.*|{_C_COMMENT})*+"
# A run that rapidjson reads, and then what may be Python's: a string, a comment or a word.
_PYTHON = (
    rf"""((?:[^"'#/TFNI-]++|{_STRING}|{_C_COMMENT})*+)"""
    r"(?:'((?:[^'\\\n]|\\.)*+)'?|#.*|(-?\w++|.|\Z))"
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_WORDS |= {word: f'"{word}"' for word in ("NaN", "Infinity", "-Infinity")}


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
    import rapidjson

    class Decoder(rapidjson.Decoder):
        start_object = list  # Of pairs, so that no repeated key is lost.
        end_object = staticmethod(as_object)

    lenient = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    decode, text = Decoder(parse_mode=lenient, number_mode=rapidjson.NM_NONE), text.rstrip()
    if any(mark in text for mark in ("'", "#", *_PYTHON_WORDS)):
        text = re.sub(_PYTHON, _as_json, text).rstrip()
    # A block that was cut out of a config often comes with its key, and with a comma.
    start, end = ("[", "]") if re.match(BEFORE_JSON + r"\{", text) else ("[{", "}]")
    try:
        content, *more = decode(f"{start}{text}\n{end}")
    except RecursionError:
        raise BadTextError(_NESTED) from None
    except rapidjson.JSONDecodeError as error:
        raise _not_json(text, str(error), len(start)) from None
    except ValueError:
        raise BadTextError("it has a number of thousands of digits") from None
    if more:
        raise BadTextError("it is not valid JSON: More follows its object")
    return _shallow(content)


def _not_json(text: str, message: str, added: int) -> BadTextError:
    """rapidjson gives the place in bytes, of which the first were `added` by us."""
    offset, _, cause = message.removeprefix("Parse error at offset ").partition(": ")
    before = text.encode()[: int(offset) - added].decode(errors="ignore")
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    cause = "It ends too soon" if before == text else cause.removesuffix(".")
    near = _excerpt(text, line, column)
    return BadTextError(f"it is not valid JSON: {cause} (at line {line}){near}")


def _as_json(found: re.Match[str]) -> str:
    plain, single_quoted, word = found.groups()
    if single_quoted is not None:
        word = '"' + single_quoted.replace("\\'", "'").replace('"', '\\"') + '"'
    return plain + _PYTHON_WORDS.get(word, word or "")


def _shallow(content: dict[str, Any]) -> dict[str, Any]:
    if nesting(content) > DEEPEST:
        raise BadTextError(_NESTED)
    return content


def _excerpt(text: str, line: int, column: int) -> str:
    near = text.split("\n", line)[line - 1][max(column - 41, 0) : column + 40].strip()
    odd = next((unicodedata.name(c, "") for c in near if not c.isascii()), "")
    return f", near {near!r}" * bool(near) + f", which has a {odd.lower()}" * bool(odd)
