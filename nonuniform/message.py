"""Typed messages between a job's processes. Each is one line: its class's name, and a JSON array of its fields."""

import json
from functools import cache

import msgspec

_CLASSES: dict[bytes, type["Message"]] = {}


class Message(msgspec.Struct, array_like=True, gc=False):
    """The types of a subclass's fields are checked on arrival. Nothing is ever unpickled."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__.encode()] = cls


def encode(message: Message) -> bytes:
    fields = json.dumps(_fields(message), separators=(",", ":"), default=_fields)
    return f"{type(message).__name__} {fields}\n".encode()


def _fields(value: object) -> object:
    """Of a message or a dataclass."""
    return msgspec.structs.astuple(value) if isinstance(value, Message) else vars(value)


def decode(line: bytes) -> Message:
    """Raises `ValueError` if `line` is not one of our messages."""
    name, _, fields = line.partition(b" ")
    decoder = _decoder(name)
    try:
        try:
            return decoder.decode(fields)
        except msgspec.DecodeError:
            # Only Python's own, slower parser reads NaN, and the lone surrogates of a file name that is not UTF-8.
            return msgspec.convert(json.loads(fields), decoder.type, str_keys=True)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


@cache
def _decoder(name: bytes) -> msgspec.json.Decoder[Message]:
    if name not in _CLASSES:
        raise ValueError(f"there is no message {name[:40]!r}")
    return msgspec.json.Decoder(_CLASSES[name])
