"""Typed messages between a job's processes. Each is one line: its class's name, a space, and its fields as JSON."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any, dataclass_transform

from pydantic import TypeAdapter, ValidationError

_CLASSES: dict[bytes, type["Message"]] = {}


@dataclass_transform()
class Message:
    """A subclass is a dataclass, whose field types are checked on arrival. Nothing is ever unpickled."""

    def __init_subclass__(cls) -> None:
        dataclass(cls)
        _CLASSES[cls.__name__.encode()] = cls


def encode(message: Message) -> bytes:
    name = type(message).__name__.encode()
    fields = _adapter(name).dump_python(message, warnings=False)
    return b"%s %s\n" % (name, json.dumps(fields, separators=(",", ":")).encode())


def decode(line: bytes) -> Message:
    """Raises `ValueError` if `line` is not one of our messages."""
    name, _, fields = line.partition(b" ")
    validator = _adapter(name).validator
    try:
        return validator.validate_json(fields)
    except ValidationError:
        if b"\\udc" not in fields:
            raise
    # Python carries a file name that is not UTF-8 as lone surrogates, which only its own, slower parser reads.
    try:
        return validator.validate_python(json.loads(fields))
    except RecursionError:
        raise ValueError("the message is nested too deeply") from None


@cache
def _adapter(name: bytes) -> TypeAdapter[Any]:
    if name not in _CLASSES:
        raise ValueError(f"there is no message {name[:40]!r}")
    return TypeAdapter(_CLASSES[name])
