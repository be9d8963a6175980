"""A script's torch optimizer as a job's update rule: it steps, with its own settings, on the rows that a rank owns."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nonuniform.errors import InputError
from nonuniform.state.model import Needs
from nonuniform.state.optimizer import Owned, Rule, in_whole_vectors
from nonuniform.state.sharded import ShardedTensor
from nonuniform.torch_private import divide_all, watch_clipping

_Group = dict[str, Any]


class _NoState(dict[Tensor, Any]):
    def __init__(self, instead: str) -> None:
        super().__init__()
        self._instead = instead

    def __missing__(self, parameter: Tensor) -> NoReturn:
        raise InputError(f"optimizer.state is not supported: {self._instead}")


class TorchOptimizer(Rule):
    """The optimizer object keeps its groups' settings, which a scheduler may change. The job keeps its state."""

    # The ends of messages, which a plug-in words for its own calls.
    FOR_STEP = "the job updates as a step commits, and clips if it is given `clip`; remove the call"
    FOR_STATE = "the job holds the moments; use job.save and job.load"
    FOR_GROUP = "in a job; add the group before making it"
    FOR_MUON = "use nonuniform.Muon"

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, clip: float | None, device: torch.device
    ) -> None:
        self.optimizer, self.clip, self._device = optimizer, clip, device
        self._name = type(optimizer).__name__
        self._is_updating = False
        if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
            raise InputError(f"this {self._name} already has state; pass a new one, since {self.FOR_STATE}")
        self._group_of = self._find_groups()
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._parameters = [parameter for parameter in self._group_of if isinstance(parameter, Tensor)]
        if strangers := set(self._parameters) - self._names.keys():
            raise InputError(f"the optimizer has {len(strangers)} parameters that are not in the model; add them to it")
        self._counter: Callable[[int], Any] = int
        self._moments = [self._find_moments(group) for group in optimizer.param_groups]
        """Of each group."""

    def guard(self, strict: bool = False) -> ExitStack:
        """Refuse the script's own calls that would change the optimizer behind the job's back, until it is closed.

        `strict` also refuses `optimizer.state_dict()`, which has no moments, and clipping, which finds no gradients.
        """
        optimizer, guards = self.optimizer, ExitStack()

        def refuse_step(*_: Any) -> None:
            if not self._is_updating:
                raise InputError(f"optimizer.step() is not supported; {self.FOR_STEP}")

        def refuse_state(_: Any, saved: dict[str, Any]) -> None:
            if saved.get("state"):
                raise InputError(f"optimizer.load_state_dict is not supported with moments: {self.FOR_STATE}")

        def refuse_group(*_: Any, **__: Any) -> NoReturn:
            raise InputError(f"optimizer.add_param_group is not supported {self.FOR_GROUP}")

        def refuse_state_dict(_: Any) -> NoReturn:
            raise InputError(f"optimizer.state_dict() is not supported: {self.FOR_STATE}")

        def refuse_clipping() -> NoReturn:
            raise InputError("clip_grad_norm_ finds no gradients, since the job holds them; pass Job(clip=...) instead")

        if strict:
            guards.enter_context(watch_clipping(refuse_clipping))
            guards.enter_context(optimizer.register_state_dict_pre_hook(refuse_state_dict))
        guards.callback(setattr, optimizer, "state", optimizer.state)
        guards.callback(vars(optimizer).pop, "add_param_group")
        vars(optimizer).update(state=_NoState(self.FOR_STATE), add_param_group=refuse_group)
        guards.enter_context(optimizer.register_step_pre_hook(refuse_step))
        guards.enter_context(optimizer.register_load_state_dict_pre_hook(refuse_state))
        return guards

    def needs(self, tensor: ShardedTensor) -> Needs:
        index = self._group(tensor)
        return Needs(() if index is None else self._moments[index])

    def learning_rate(self, step: int) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        self._step_on(rows, divisor, lambda _: step - 1)

    def _step_on(self, rows: Sequence[Owned], divisor: float, updates: Callable[[ShardedTensor], int]) -> None:
        """`updates` tells how many a weight has had since its moments were zero."""
        if rows and not math.isclose(divisor, 1, rel_tol=1e-14):
            divide_all([owned.gradient for owned in rows], divisor)
        groups: list[_Group] = [group | {"params": []} for group in self.optimizer.param_groups]
        state = {}
        with in_whole_vectors(rows) as pieces:
            for tensor, weight, gradient, moments in pieces:
                if (index := self._group(tensor)) is not None:
                    groups[index]["params"].append(parameter := _with_gradient(weight, gradient))
                    state[parameter] = self._state(tensor.moments, moments, updates(tensor))
            given = _count_moments(state)
            own = {"param_groups": groups, "state": state}
            with _replaced(self.optimizer, own), _replaced(self, {"_is_updating": True}):
                self.optimizer.step()
        if _count_moments(state) > given:
            raise InputError(f"{self._name} has begun to keep another moment; turn on its momentum from the start")

    def _find_groups(self) -> dict[Tensor | ShardedTensor, int]:
        groups = enumerate(self.optimizer.param_groups)
        return {parameter: index for index, group in groups for parameter in group["params"]}

    def _group(self, tensor: ShardedTensor) -> int | None:
        return self._group_of.get(tensor if tensor.handle is None else tensor.handle)

    def _state(self, names: Sequence[str], moments: Sequence[Tensor], updates: int) -> dict[str, Any]:
        return dict(zip(names, moments, strict=True)) | {"step": self._counter(updates)}

    def _find_moments(self, group: _Group) -> list[str]:
        """The names of its state, by trying it. It must do to a row, from zero moments, as it does to the whole."""
        start, *gradients = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0)).to(self._device)
        whole, rows = start.clone(), list(start.clone()[:, None])
        own: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        try:
            for gradient in gradients:
                whole.grad = gradient.clone()
                self._try(group, [whole], own)
            found = [key for key, value in own[whole].items() if getattr(value, "shape", None) == whole.shape]
            if isinstance(counter := own[whole].get("step"), Tensor):
                self._counter = partial(counter.new_full, ())
            moments = [[torch.zeros_like(row) for _ in found] for row in rows]
            for updates, gradient in enumerate(gradients):
                parts = list(map(_with_gradient, rows, gradient.clone()[:, None]))
                states = [self._state(found, kept, updates) for kept in moments]
                self._try(group, parts, dict(zip(parts, states, strict=True)))
            if torch.allclose(torch.cat(rows), whole, rtol=1e-4, atol=1e-5):
                return found
        except (KeyError, ValueError, TypeError, RuntimeError, AssertionError):
            pass
        raise InputError(
            f"the optimizer {self._name} is not supported as it is set up: it must update each element by "
            "itself from moments that start at zero, as Adam, AdamW, SGD, RMSprop and Adagrad do"
            + f"; {self.FOR_MUON}"
            * ("muon" in self._name.lower())
        )

    def _try(self, group: _Group, parameters: list[Tensor], state: dict[Tensor, dict[str, Any]]) -> None:
        """A step that the script's hooks and wrappers do not see, and that leaves no trace."""
        unhooked: dict[str, Any] = {"_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}
        groups = [group | {"params": parameters, "lr": 0.1}]
        with _replaced(self.optimizer, vars(self.optimizer) | unhooked | {"param_groups": groups, "state": state}):
            type(self.optimizer).step(self.optimizer)


def _count_moments(state: dict[Tensor, dict[str, Any]]) -> int:
    return sum(isinstance(value, Tensor) and value.dim() > 0 for own in state.values() for value in own.values())


def _with_gradient(weight: Tensor, gradient: Tensor) -> Tensor:
    parameter = weight.detach()
    parameter.grad = gradient
    return parameter


@contextmanager
def _replaced(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    kept = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(kept)
