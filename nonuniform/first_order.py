"""For backward passes that are written by hand, and cannot themselves be differentiated."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from nonuniform.errors import InputError


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`. torch's `once_differentiable` lets the second derivative be zero in most cases."""

    @wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise InputError("nonuniform's layers have no second derivative; call backward without create_graph")
        return backward(*arguments)

    return checked
