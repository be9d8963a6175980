"""A conversation as its chat template writes it, and where the assistant's turns lie in that text."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from moe.data.rows import Conversation, checked_text
from nonuniform.errors import InputError

Messages = list[dict[str, Any]]

TODAY = datetime(2025, 1, 1)
"""For templates that write the date. With the real one, hosts and resumed runs would have other tokens."""
_DATE_FILTERS = "".join(f" | replace('%{code}', '{TODAY:%{code}}')" for code in "YymdbBaAHMS")
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}"
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PROBE = "NONUNIFORM0PROBE"
_REPLY = {"role": "assistant", "content": _PROBE}
_QUESTION = {"role": "user", "content": "?"}
_UNLOCATED = (
    "has an assistant's turn that cannot be located in what the chat template of data.tokenizer writes. "
    "Put {% generation %} and {% endgeneration %} around those turns in the template, or give prompts and completions."
)


class Turn(NamedTuple):
    """Characters of the text, from after the turn's header through its end-of-turn token."""

    start: int
    stop: int
    end_token: int | None


class ChatTemplate:
    """The template of a `transformers` tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map
        added: Mapping[int, Any] = tokenizer.added_tokens_decoder
        self._special = {token.content: number for number, token in added.items() if token.special}
        names = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._next_special = re.compile(rf"\s*({names})")
        self._last_special = re.compile(rf"({names})\Z")
        self._longest = max(map(len, self._special), default=0)

    def render(self, conversation: Conversation) -> tuple[str, list[Turn]]:
        """The text, and the turns that count, in order."""
        try:
            text, spans = self._text_and_spans(conversation)
            return checked_text(text), [self._turn(text, start, stop) for start, stop in spans]
        except InputError as error:
            raise InputError(f"{conversation.place} {error}") from None

    def _text_and_spans(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        messages, tools = conversation.messages, conversation.tools
        text, marked = self._write(messages, tools)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        counted = [index for index in replies if index >= conversation.prompt_messages]
        if marked and counted == replies:
            return text, marked
        if marked and len(marked) == len(replies):
            return text, marked[len(replies) - len(counted) :]
        spans: list[tuple[int, int]] = []
        for index in counted:
            start = self._start(text, messages[:index], tools)
            stop = self._stop(text, start, messages[: index + 1], tools)
            if not (spans[-1][1] if spans else 0) <= start <= stop:
                raise InputError(_UNLOCATED)
            spans.append((start, stop))
        return text, spans

    def _start(self, text: str, history: Messages, tools: Messages | None) -> int:
        for before in self._beginnings(history, tools):
            if before is not None and text.startswith(before):
                return len(before)
        raise InputError(_UNLOCATED)

    def _beginnings(self, history: Messages, tools: Messages | None) -> Iterator[str | None]:
        """What may precede the reply to `history`. A template may write earlier turns anew once a question follows."""
        if self._has_generation_prompt:
            yield self._attempt(history, tools, prompted=True)
        for rest in ([_REPLY, _QUESTION], [_REPLY]):
            before, found, _ = (self._attempt(history + rest, tools) or "").partition(_PROBE)
            yield before if found else None

    def _stop(self, text: str, start: int, so_far: Messages, tools: Messages | None) -> int:
        """Where the last message of `so_far` ends."""
        alone = (self._attempt(so_far, tools) or "").rstrip()
        if len(alone) > start and text.startswith(alone):
            return len(alone)
        # The turn is written otherwise once more follows, as when its reasoning is dropped. Look for what closes it.
        closings = set(self._closings)
        if own := self._ending(alone, len(alone)):
            closings.add(own[1])
        content = str(so_far[-1].get("content", "")).strip()
        if any(each in content for each in closings):  # It quotes one.
            if (start := text.find(content, start)) < 0:
                raise InputError(_UNLOCATED)
            start += len(content)
        found = [(at, each) for each in closings if (at := text.find(each, start)) >= 0]
        if not found:
            raise InputError(_UNLOCATED)
        at, closing = min(found)
        return at + len(closing) if self._closes_turns else at

    def _turn(self, text: str, start: int, stop: int) -> Turn:
        """Some templates leave the end-of-turn token out of their marks, and the model would never learn to stop."""
        closing = self._ending(text, start + len(text[start:stop].rstrip()))
        if closing and closing.start() >= start:
            return Turn(start, stop, self._special[closing[1]])
        closing = self._next_special.match(text, stop)
        if closing and self._closes_turns and closing[1] in self._closings:
            return Turn(start, closing.end(), self._special[closing[1]])
        return Turn(start, stop, None)

    @cached_property
    def _has_generation_prompt(self) -> bool:
        return self._attempt([_QUESTION], None, prompted=True) != self._attempt([_QUESTION], None)

    @cached_property
    def _closings(self) -> set[str]:
        """The special tokens that follow a reply."""
        matches = (
            self._next_special.match(self._after_reply(_QUESTION)),
            self._next_special.match(self._after_reply()),
        )
        return {match[1] for match in matches if match}

    @cached_property
    def _closes_turns(self) -> bool:
        """Whether there are end-of-turn tokens. If not, a special token after a reply opens the next turn."""
        return self._next_special.search(self._after_reply()) is not None

    def _after_reply(self, *later: dict[str, Any]) -> str:
        return (self._attempt([_QUESTION, _REPLY, *later], None) or "").partition(_PROBE)[2]

    def _ending(self, text: str, stop: int) -> re.Match[str] | None:
        """The special token that ends at `stop`."""
        return self._last_special.search(text, max(stop - self._longest, 0), stop)

    def _attempt(self, messages: Messages, tools: Messages | None, prompted: bool = False) -> str | None:
        """None if the template refuses these messages, which are not the user's."""
        try:
            return self._write(messages, tools, prompted)[0]
        except InputError:
            return None

    def _write(
        self, messages: Messages, tools: Messages | None, prompted: bool = False
    ) -> tuple[str, list[tuple[int, int]]]:
        """The text of `apply_chat_template`, and the characters inside the template's generation marks."""
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        try:
            template = self._tokenizer.get_chat_template(None, tools)
            rendered: Any = render_jinja_template(
                conversations=[messages],
                tools=None if tools is None else [*tools],
                chat_template=_FIXED_DATE + template if "strftime_now" in template else template,
                return_assistant_tokens_mask="endgeneration" in template and bool(_GENERATION.search(template)),
                add_generation_prompt=prompted,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(f"is refused by the chat template of data.tokenizer ({cause}). Correct it.") from None
        texts, spans = rendered
        return texts[0], _joined(spans[0]) if spans else []


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """A template may mark the parts of one turn separately."""
    joined: list[tuple[int, int]] = []
    for start, stop in spans:
        if joined and start <= joined[-1][1]:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined
