"""A script's state as JSON and back, so that it reaches newcomers and checkpoints without pickle."""

import base64
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch


def to_plain(value: Any) -> Any:
    """All that JSON lacks becomes `{kind: contents}`. Raises TypeError for an object of any other class."""
    match value:
        case np.generic():
            return to_plain(value.item())
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [to_plain(item) for item in value]
        case tuple() | set():
            return {"tuple" if isinstance(value, tuple) else "set": to_plain(list(value))}
        case Mapping():
            pairs = [[to_plain(key), to_plain(item)] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        case Namespace():
            return {"namespace": to_plain(vars(value))}
        case Path():
            return {"path": str(value)}
        case np.ndarray():
            return {"array": to_plain(torch.tensor(value))}
        case torch.Tensor():
            return {"tensor": base64.b64encode(safetensors.torch.save({"": value.cpu().contiguous()})).decode()}
    raise TypeError(f"a {type(value).__name__} cannot be kept without pickle")


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    makers: dict[str, Any] = {
        "float": float,
        "tuple": tuple,
        "set": set,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "namespace": lambda fields: Namespace(**fields),
        "path": Path,
        "array": torch.Tensor.numpy,
        "tensor": lambda text: safetensors.torch.load(base64.b64decode(text))[""],
    }
    return makers[kind](from_plain(contents))
