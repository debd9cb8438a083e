"""Recipes arrive copied from web pages and chats. This takes the wrapping off."""

import codecs
import re

from streamq.recipes.recipe import BadRecipeError

_TABLE_RULE = re.compile(r"\|[ :|-]*\|")
_ESCAPED = re.compile(r"\\([|*_])")


def unwrapped(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise BadRecipeError("it is not text. Save it as UTF-8") from None
    lines = text.replace("\N{NO-BREAK SPACE}", " ").replace("\r\n", "\n").replace("\r", "\n")
    return "\n".join(map(_unwrapped_line, lines.split("\n"))).strip()


def _unwrapped_line(line: str) -> str:
    bare = line.strip()
    if bare.startswith(("```", "~~~")) or _TABLE_RULE.fullmatch(bare):
        return ""
    if len(bare) > 1 and bare[0] == bare[-1] == "|":
        return _ESCAPED.sub(r"\1", bare[1:].rstrip(" \t|").lstrip())
    return line
