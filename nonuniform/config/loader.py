"""Reading a YAML config and its `section.key=value` overrides.

Values stay text until a field's type says what they are, so `output: 007` and `path: no` mean what they say.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from nonuniform.config.schema import S, parse
from nonuniform.errors import InputError

MAX_BYTES = 4 << 20
MAX_DEPTH = 16
MAX_VALUES = 500_000
_NULLS = ("", "~", "null", "Null", "NULL")
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}")


def load_config(section: type[S], path: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> S:
    return parse(section, read_config(path, overrides))


def read_config(path: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The values of the file, if there is one, with the overrides applied."""
    values = {} if path is None else _read_file(Path(path).expanduser())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(parts := key.strip().split(".")) or len(parts) > MAX_DEPTH:
            raise InputError(f"cannot read the override '{override}'; write it as section.key=value")
        structured = text.lstrip().startswith(("[", "{", '"', "'"))
        _assign(values, parts, _parse(text, key) if structured else _scalar(text), key)
    return values


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """`[CONFIG] [key=value ...]` as the file and the overrides."""
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):
        return arguments[0], list(arguments[1:])
    return None, list(arguments)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a config")
    values = _parse(data, str(path))
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold sections such as 'train:', each with its keys")
    return values or {}


def _parse(text: str | bytes, source: str) -> Any:
    too_deep = InputError(f"{source} is nested more than {MAX_DEPTH} levels deep")
    left = MAX_VALUES

    def convert(node: yaml.Node, depth: int) -> Any:
        nonlocal left
        if depth > MAX_DEPTH:
            raise too_deep
        if (left := left - 1) < 0:
            raise InputError(f"{source} has over {MAX_VALUES:,} values once its aliases are expanded")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                problem = f"'{key.value}' is given twice" if isinstance(key.value, str) else "a key must be a name"
                raise InputError(f"{source}, line {key.start_mark.line + 1}: {problem}")
            own[key.value] = convert(value, depth + 1)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            own = other | own if isinstance(other, dict) else own
        return own

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise InputError(f"{source}{where}: not valid YAML ({error.problem}){tabs}") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise too_deep from None
    return None if root is None else convert(root, 0)


def _scalar(text: str) -> str | float | None:
    if text in _NULLS:
        return None
    return float(text) if _SCIENTIFIC.fullmatch(text) else text  # As a float, 16e6 is a valid integer too.


def _assign(values: Any, parts: Sequence[str], value: Any, key: str) -> None:
    head, *rest = parts
    index: Any = head
    if isinstance(values, list) and head.isdecimal() and int(head) < len(values):
        index = int(head)
    elif not isinstance(values, dict):
        raise InputError(f"cannot override {key}: there is no '{head}' inside {values!r:.60}")
    elif values.get(head) is None:
        values[head] = {}
    if rest:
        _assign(values[index], rest, value, key)
    else:
        values[index] = value
