"""Runs a stranger's chat template: in transformers' Jinja sandbox, on a fixed day, to an end."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from streamq.errors import InputError
from streamq.forward.texts.records import Conversation

MOST_STEPS = 10_000_000  # Real templates take some tens for a message.
# A job must get the same tokens after midnight. Two-digit numbers make %-d the same as %d.
_DAY = {"Y": "2025", "y": "25", "m": "11", "B": "November", "b": "Nov", "d": "12", "e": "12"}
_DAY |= {"A": "Wednesday", "a": "Wed", "H": "10", "I": "10", "M": "30", "S": "30", "p": "AM"}
_DAY |= {"F": "2025-11-12", "T": "10:30:30", "Z": "UTC", "z": "+0000"}
# transformers passes no function to a template, so a macro hides its own.
_FIXED_DAY = (
    "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
    + "".join(f" | replace('%{code}', {json.dumps(value)})" for code, value in _DAY.items())
    + " }}{% endmacro %}\n"
)


class RefusalError(Exception):
    """The template failed on a conversation."""


class EndlessError(RefusalError):
    pass


def rendered(tokenizer: Any, conversation: Conversation) -> str:
    tools = conversation.tools or None
    try:
        template = _FIXED_DAY + tokenizer.get_chat_template(tools=tools)
        with _bounded():
            text: str = tokenizer.apply_chat_template(
                conversation.messages, tools=tools, chat_template=template, tokenize=False
            )
    except EndlessError:
        raise
    except ImportError as error:  # Of a Jinja whose sandbox has known holes.
        raise InputError(str(error)) from None
    except Exception as error:  # A template can raise anything.
        raise RefusalError(f"{error!s:.200}" or type(error).__name__) from None
    return text


@contextmanager
def _bounded() -> Iterator[None]:
    """The sandbox allows loops within loops. Steps, unlike seconds, are the same everywhere."""
    left, before = MOST_STEPS, sys.gettrace()

    def step(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal left
        if frame.f_code.co_filename != "<template>":
            return None
        if (left := left - 1) < 0:
            raise EndlessError(f"it had not ended after {MOST_STEPS:,} steps")
        return step

    sys.settrace(step)
    try:
        yield
    finally:
        sys.settrace(before)
