"""Turns a conversation into text through the model's template, with no turn lost."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from streamq.errors import InputError
from streamq.forward.texts import rewording
from streamq.forward.texts.records import Conversation
from streamq.forward.texts.rewording import Rewording
from streamq.forward.texts.template import EndlessError, RefusalError, rendered

_IN_TWO_ROLES = (
    rewording.tools_in_system,
    rewording.calls_in_content,
    rewording.results_from_user,
    rewording.system_from_user,
)
_REWORDINGS = (rewording.arguments_as_strings, *_IN_TWO_ROLES, rewording.content_as_parts)

# A template drops what it does not know in silence, so it is first tried on marked samples.
_MARK = re.compile(r"marked\d")
_ID = "call00001"  # Mistral's templates want nine characters.
_OPENING = [{"role": "system", "content": "marked1"}, {"role": "user", "content": "marked2"}]
_ANSWER = {"role": "assistant", "content": "marked3"}
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {"a": "marked4"}}}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"name": "f", "description": "marked5", "parameters": _SCHEMA | {"required": ["a"]}}
_WITHOUT_TOOLS = Conversation([*_OPENING, _ANSWER], [])
_WITH_TOOLS = Conversation(
    [
        *_OPENING,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "marked6", "name": "f", "tool_call_id": _ID},
        _ANSWER,
    ],
    [{"type": "function", "function": _TOOL}],
)


class Chat:
    def __init__(self, tokenizer: Any, source: str, may_write_plainly: bool) -> None:
        self._tokenizer, self._source, self._may_write_plainly = (
            tokenizer,
            source,
            may_write_plainly,
        )
        self._needs: dict[bool, Sequence[Rewording] | RefusalError] = {}

    def text_of(self, conversation: Conversation, where: Callable[[], str]) -> str:
        if not self._tokenizer.chat_template:
            cause = "has no chat template"
        else:
            try:
                return self._through_template(conversation)
            except RefusalError as error:
                cause = f"has a chat template that fails on it ({error})"
        if self._may_write_plainly:
            return rewording.written_plainly(conversation)
        raise InputError(
            f"{where()} is a conversation, and {self._source} {cause}. Give plain text or records "
            'with a "text", put a chat_template.jinja beside the tokenizer, or leave out --text.'
        )

    def _through_template(self, conversation: Conversation) -> str:
        has_tools = bool(conversation.tools) or any(
            each["role"] == "tool" or "tool_calls" in each for each in conversation.messages
        )
        if has_tools not in self._needs:
            self._needs[has_tools] = self._fewest(_WITH_TOOLS if has_tools else _WITHOUT_TOOLS)
        if isinstance(needs := self._needs[has_tools], RefusalError):
            raise needs
        try:
            return self._reworded(conversation, needs)
        except EndlessError as error:
            self._needs[has_tools] = error
            raise
        except RefusalError:  # Such as two calls at once, or turns out of order.
            parts = [each for each in needs if each is rewording.content_as_parts]
            return self._reworded(conversation, [*_IN_TWO_ROLES, rewording.alternating, *parts])

    def _fewest(self, sample: Conversation) -> Sequence[Rewording] | RefusalError:
        """The rewordings with which the template shows all of the sample."""
        marks = set(_MARK.findall(json.dumps(sample)))
        failure = RefusalError("it leaves out what is said")
        for count in range(len(_REWORDINGS) + 1):
            for chosen in itertools.combinations(_REWORDINGS, count):
                try:
                    text = self._reworded(sample, chosen)
                except EndlessError as error:
                    return error
                except RefusalError as error:
                    failure = error
                    continue
                if marks <= set(_MARK.findall(text)):
                    return chosen
        return failure

    def _reworded(self, conversation: Conversation, rewordings: Sequence[Rewording]) -> str:
        for reword in rewordings:
            conversation = reword(conversation)
        return rendered(self._tokenizer, conversation)
