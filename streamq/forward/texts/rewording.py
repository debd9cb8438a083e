"""Ways to say a conversation to a chat template that lacks some of its parts, or to none."""

import json
from collections.abc import Callable
from typing import Any

from streamq.forward.texts.records import Conversation, Message

Rewording = Callable[[Conversation], Conversation]


def tools_in_system(conversation: Conversation) -> Conversation:
    messages, tools = conversation
    if not tools:
        return conversation
    listed = "\n".join(["You can call these tools:", *map(_json, tools)])
    if messages[0]["role"] != "system":
        return Conversation([{"role": "system", "content": listed}, *messages], [])
    return Conversation([_followed_by(messages[0], listed), *messages[1:]], [])


def calls_in_content(conversation: Conversation) -> Conversation:
    def written(message: Message) -> Message:
        calls = "\n".join(_json(call["function"]) for call in message.get("tool_calls", ()))
        return _followed_by({k: v for k, v in message.items() if k != "tool_calls"}, calls)

    return _each(conversation, written)


def arguments_as_strings(conversation: Conversation) -> Conversation:
    """As OpenAI's API has them, which DeepSeek's templates expect."""

    def written(message: Message) -> Message:
        calls = [
            call | {"function": own | {"arguments": _json(own["arguments"])}}
            for call in message.get("tool_calls", ())
            for own in [call["function"]]
        ]
        return message | {"tool_calls": calls} if calls else message

    return _each(conversation, written)


def results_from_user(conversation: Conversation) -> Conversation:
    return _as_user(conversation, "tool")


def system_from_user(conversation: Conversation) -> Conversation:
    return _as_user(conversation, "system")


def alternating(conversation: Conversation) -> Conversation:
    """The user speaks first, and nobody twice in a row."""
    messages = _joined(conversation.messages)
    if messages[0]["role"] == "assistant":
        messages = [{"role": "user", "content": ""}, *messages]
    return conversation._replace(messages=messages)


def content_as_parts(conversation: Conversation) -> Conversation:
    """Some vision models' templates read nothing else."""
    return _each(conversation, lambda m: m | {"content": [{"type": "text", "text": m["content"]}]})


def written_plainly(conversation: Conversation) -> str:
    messages = calls_in_content(tools_in_system(conversation)).messages
    return "\n\n".join(f"{each['role'].capitalize()}: {each['content']}" for each in messages)


def _each(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return conversation._replace(messages=list(map(change, conversation.messages)))


def _as_user(conversation: Conversation, role: str) -> Conversation:
    messages = [
        {"role": "user", "content": each["content"]} if each["role"] == role else each
        for each in conversation.messages
    ]
    return conversation._replace(messages=_joined(messages))


def _joined(messages: list[Message]) -> list[Message]:
    joined = messages[:1]
    for message in messages[1:]:
        is_plain = message["role"] != "tool" and "tool_calls" not in message | joined[-1]
        if is_plain and message["role"] == joined[-1]["role"]:
            joined[-1] = _followed_by(joined[-1], message["content"])
        else:
            joined.append(message)
    return joined


def _followed_by(message: Message, more: str) -> Message:
    return message | {"content": "\n\n".join(filter(None, [message["content"], more]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
