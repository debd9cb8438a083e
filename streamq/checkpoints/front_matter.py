"""The YAML block at the top of a README, as text alone and within limits."""

import codecs
import re
from typing import TYPE_CHECKING

from streamq.containers.limits import BadFileError, refuse_lfs_pointer
from streamq.sizes import MiB

if TYPE_CHECKING:
    from yaml import Node

LARGEST = MiB
_LARGEST_VALUE = 2**15  # In characters, with its aliases spelled out.
_START = re.compile(r"\s*---[ \t]*\n")
_END = re.compile(r"^(---|\.\.\.)[ \t]*$", re.MULTILINE)
_UNWRITABLE = re.compile(r"[\0\ud800-\udfff]")

Pairs = tuple[tuple[str, str], ...]


def writable(text: str) -> str:
    """Without what C strings or UTF-8 cannot hold."""
    return _UNWRITABLE.sub("\ufffd", text)


class FrontMatter:
    """Values are never built from the YAML, so `no` and `1.10` stay as written and no tag runs."""

    def __init__(self, start: bytes = b"") -> None:
        """From a README's first bytes."""
        self._nodes = _top_level(_block(start))
        self.left_out: dict[str, None] = {}  # Keys that were asked for, and have no usable value.

    def text(self, *keys: str) -> str | None:
        """Of the first key that has one. A list is joined by commas."""
        return next(filter(None, (",".join(self.texts(key)) for key in keys)), None)

    def texts(self, key: str) -> tuple[str, ...]:
        found = self.entries(key)
        if not all(isinstance(entry, str) for entry in found):
            self.left_out[key] = None
        return tuple(entry for entry in found if isinstance(entry, str))

    def entries(self, key: str) -> tuple[str | Pairs, ...]:
        """Texts and flat tables. One alone counts as a list of one."""
        if (node := self._nodes.get(key)) is None:
            return ()
        found: list[str | Pairs] = []
        size = 0
        for item in node.value if _is_list(node) else [node]:
            if _is_table(item):
                pairs = [(_text(name), _text(value)) for name, value in item.value]
                size += sum(len(name) + len(value) + 1 for name, value in pairs)
            else:
                size += len(item.value) + 1
            if size > _LARGEST_VALUE:
                self.left_out[key] = None
                return ()
            if _is_table(item):
                found.append(tuple((writable(k), writable(v)) for k, v in pairs if k and v))
            elif not isinstance(item.value, str):
                self.left_out[key] = None
            elif text := _text(item):
                found.append(writable(text))
        return tuple(found)


def _is_list(node: "Node") -> bool:
    return type(node).__name__ == "SequenceNode"


def _is_table(node: "Node") -> bool:
    return type(node).__name__ == "MappingNode"


def _text(node: "Node") -> str:
    return node.value if isinstance(node.value, str) and not node.tag.endswith(":null") else ""


def _block(data: bytes) -> str:
    refuse_lfs_pointer(data[:256], len(data))
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_wide else "utf-8-sig", "replace"))
    if not (start := _START.match(text)):
        return ""
    if not (end := _END.search(text, start.end())):
        raise BadFileError(f"its front matter has no closing --- within {LARGEST // MiB} MiB")
    # YAML forbids tabs that published cards have. Blank lines keep the numbers in errors true.
    return "\n" * start[0].count("\n") + text[start.end() : end.start()].replace("\t", "  ")


def _top_level(block: str) -> dict[str, "Node"]:
    if not block:
        return {}
    import yaml  # Jobs without a card start sooner without it.

    try:
        root = yaml.compose(block, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise BadFileError(f"its front matter is not valid YAML{place}") from None
    if root is not None and not _is_table(root):
        raise BadFileError("its front matter is not a table of keys and values")
    return {_text(key): value for key, value in root.value} if root else {}
