"""The document in a row of JSON Lines or Parquet. Errors are phrased to follow the row's place."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nonuniform.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_MESSAGE = '{"role": "user", "content": "..."}'

Text = Iterable[str]  # in blocks


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    prompt_messages: int = 0
    """So many messages are a prompt, in which not even the assistant's turns count."""
    place: str = "a conversation"
    """For errors."""


Document = Text | Completion | Conversation


def needed_keys(keys: Collection[str], text_key: str) -> list[str]:
    """Those of a row's `keys` that its document may be made of."""
    needed = [text_key] if text_key in keys else []
    if "messages" in keys:
        needed.append("messages")
    if "prompt" in keys and "completion" in keys:
        needed += ["prompt", "completion"]
    if not needed:
        found = ", ".join(repr(key[:40]) for key in list(keys)[:10]) or "none"
        raise InputError(
            f"has no key {text_key!r} (its keys: {found}). Add it, or set data.text_key. "
            "To fine-tune, give 'prompt' and 'completion', or 'messages'."
        )
    if "tools" in keys and needed != [text_key]:
        needed.append("tools")
    return list(dict.fromkeys(needed))


def row_document(row: Mapping[str, Any], text_key: str, file: object, unit: str, number: int) -> Document:
    """Its text if it has one, else its messages, else its prompt and completion."""
    if isinstance(text := row.get(text_key), str):
        return [checked_text(text)]
    keys = needed_keys(row, text_key)
    place = f"{file}, {unit} {number},"
    if row.get("messages") is not None:
        return Conversation(_messages(row, "messages"), _tools(row), place=place)
    if "completion" not in keys:
        if text_key not in keys:
            raise InputError("has null under 'messages'. Remove it.")
        raise InputError(f"has no string under {text_key!r}. Remove it, or set data.text_key.")
    prompt, completion = row["prompt"], row["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(checked_text(prompt), checked_text(completion))
    if isinstance(prompt, list) and isinstance(completion, list):
        return Conversation(_messages(row, "prompt") + _messages(row, "completion"), _tools(row), len(prompt), place)
    raise InputError("needs two strings, or two lists of messages, under 'prompt' and 'completion'. Correct it.")


def checked_text(text: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise InputError(f"holds half of a surrogate pair, {half[0]!a}. Remove that escape.")
    return text


def _messages(row: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(row[key], list):
        raise InputError(f"has no list under {key!r}. Give a list of objects such as {_MESSAGE}.")
    messages = []
    for number, message in enumerate(row[key], 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"has no 'role' in message {number} of {key!r}. Write each as {_MESSAGE}.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise InputError(f"has no 'content' in message {number} of {key!r}. Write each as {_MESSAGE}.")
        # Templates expect a missing key where Parquet and some APIs write null.
        messages.append({name: value for name, value in message.items() if value is not None})
    return messages


def _tools(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """They are often kept as a string of JSON, since their schemas differ from row to row."""
    tools = row.get("tools") or []
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError):
        tools = None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError("has no list of JSON schemas under 'tools'. Correct it, or remove that key.")
    return tools or None
