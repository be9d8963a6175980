"""Reading a user's JSON file into a checked type."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from nonuniform.errors import InputError

MAX_BYTES = 64 << 20
T = TypeVar("T")


def read_json(path: Path, adapter: TypeAdapter[T], key: str, expected: str) -> T:
    """`key` is the config key that named the file, and `expected` says what the file should be."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{key}: cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{key}: {path} is over {MAX_BYTES >> 20} MiB, the limit")
    try:
        return adapter.validate_python(json.loads(data))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        problem = f"{where.lstrip('.') or 'the top level'}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON: {error}"
    raise InputError(f"{key}: {path} must be {expected} ({problem})")
