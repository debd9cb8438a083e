"""The shapes that datasets give a text or a conversation, brought into those of transformers."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content")
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
)
_BESIDE_A_QUESTION = ("input", "context")
_SYSTEM = ("system", "system_prompt")
KEYS = frozenset(["tools"]).union(_CONVERSATIONS, _TEXTS, _BESIDE_A_QUESTION, _SYSTEM, *_EXCHANGES)
_ACCEPTED = ", ".join([*_TEXTS, *_CONVERSATIONS, *map(" with ".join, _EXCHANGES)])
_CALL = "function_call"
_ROLES = {  # Any other speaker is the user.
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", _CALL), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_KEPT = ("name", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_MOST_KEYS_SHOWN = 12


class Conversation(NamedTuple):
    """Every message has a role of the four usual ones, and a string as its content."""

    messages: list[Message]
    tools: list[dict[str, Any]]


class Record(NamedTuple):
    content: str | Conversation
    where: Callable[[], str]  # For a message, while the file is open.


class ShapeError(Exception):
    """With the cause and the cure. Whoever read the record adds its place."""


def parse_record(value: Any) -> str | Conversation | None:
    """None for a record that is empty."""
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, list):
        return _conversation(value, {})
    if not isinstance(value, dict):
        raise ShapeError(f"it is {_shown(value)}. Give an object with one of: {_ACCEPTED}.")
    for key in _CONVERSATIONS:
        if value.get(key):
            return _conversation(_objects(value[key], key), value)
    for question, answer in _EXCHANGES:
        if value.get(question) and value.get(answer) is not None:
            return _exchange(value, question, answer)
    for key in _TEXTS:
        if value.get(key):
            return parse_record(_content(value[key], key))
    if value.keys() & {*_CONVERSATIONS, *_TEXTS} or any(value.keys() >= {*e} for e in _EXCHANGES):
        return None
    raise ShapeError(
        f"it has {_keys(value)}, and streamq reads one of: {_ACCEPTED}. Rename the key that holds "
        "the text."
    )


def _exchange(record: dict[str, Any], question: str, answer: str) -> str | Conversation | None:
    asked, answered = record[question], record[answer]
    if isinstance(asked, list):
        last = answered if isinstance(answered, list) else [_turn("assistant", answered)]
        return _conversation(asked + last, record)
    asked, answered = _content(asked, question), _content(answered, answer)
    if answer == "completion":  # As TRL reads two strings: one text, with no template.
        return parse_record(asked + answered)
    beside = [record[key] for key in _BESIDE_A_QUESTION if isinstance(record.get(key), str)]
    whole = "\n\n".join(filter(None, [asked, *beside]))
    return _conversation([_turn("user", whole), _turn("assistant", answered)], record)


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _conversation(turns: list[Any], record: dict[str, Any]) -> Conversation | None:
    messages = list(map(_message, turns))
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        return None
    system = next((record[key] for key in _SYSTEM if isinstance(record.get(key), str)), "")
    if system and messages[0]["role"] != "system":
        messages.insert(0, _turn("system", system))
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in _objects(record.get("tools"), "tools")
    ]
    return Conversation(messages, tools)


def _message(turn: Any) -> Message:
    turn = turn if isinstance(turn, dict) else _decoded(turn)
    speaker = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    if not isinstance(speaker, str) or not turn.keys() & {"content", "value", "tool_calls", _CALL}:
        found = f"has {_keys(turn)}" if isinstance(turn, dict) else f"is {_shown(turn)}"
        raise ShapeError(f"a message {found}. Give each role and content, or from and value.")
    said = turn.get("value") if turn.get("content") is None else turn["content"]
    role = _ROLES.get(speaker.lower(), "user")
    calls = _objects(turn.get("tool_calls") or turn.get(_CALL), "tool_calls")
    if speaker == _CALL:  # LLaMA-Factory's. What is no call stays as it was said.
        with suppress(ShapeError):
            calls, said = list(map(_call, _objects(said, _CALL))), ""
    if role == "tool" and not isinstance(said, str | None) and not _are_parts(said):
        said = json.dumps(said, ensure_ascii=False, default=str)
    message = _turn(role, _content(said, "content"))
    message |= {key: turn[key] for key in _KEPT if turn.get(key) and isinstance(turn[key], str)}
    return message | {"tool_calls": list(map(_call, calls))} if calls else message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ShapeError(f"a tool call has {_keys(call)}. Give each a function with a name.")
    arguments = _decoded(function.get("arguments") or {})
    own = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    function = {"name": function["name"], "arguments": arguments}
    return own | {"type": "function", "function": function}


def _content(value: Any, key: str) -> str:
    """Of a list of parts, the text. Images and sound are left out."""
    if isinstance(value, str | None):
        return value or ""
    if not _are_parts(value):
        raise ShapeError(f"its {key} is {_shown(value)}. Give a string, or a list of text parts.")
    texts = (part if isinstance(part, str) else part.get("text") for part in value)
    return "\n".join(text for text in texts if text and isinstance(text, str))


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and part.keys() & {"type", "text"})
        for part in value
    )


def _objects(value: Any, key: str) -> list[dict[str, Any]]:
    """Datasets store a list, or its items, as JSON in a string where the items' keys vary."""
    found = _decoded(value) or []
    found = [found] if isinstance(found, dict) else found
    items = list(map(_decoded, found)) if isinstance(found, list) else [found]
    for item in items:
        if not isinstance(item, dict):
            raise ShapeError(f"its {key} holds {_shown(item)}. Give a list of objects there.")
    return items


def _decoded(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _keys(value: dict[str, Any]) -> str:
    shown = [f"{key!s:.40}" for key in value][:_MOST_KEYS_SHOWN]
    return f"the keys {', '.join(shown)}" if shown else "no keys"


def _shown(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False, default=str):.60}"
