"""The script's own optimizer as a job's update rule: it steps, with its own settings, on the rows that we own."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.surface import refusal
from nonuniform.errors import InputError
from nonuniform.state.optimizer import Owned, in_whole_vectors
from nonuniform.state.sharded import WEIGHT, ShardedTensor
from nonuniform.torch_private import divide_all

_Group = dict[str, Any]
_HELD_BY_JOB = "the job holds the moments; use deepspeed.utils.safe_*, or engine.save_checkpoint and load_checkpoint"


class _NoState(dict[Tensor, Any]):
    def __missing__(self, parameter: Tensor) -> NoReturn:
        raise InputError(f"optimizer.state is not supported: {_HELD_BY_JOB}")


class ClientOptimizer:
    """The optimizer object keeps its groups' settings, which a scheduler may change. The job keeps its state."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, clip: float | None, after: Callable[[int], None]
    ) -> None:
        """`after` is called with the step's number once it is applied, as a part of its commit."""
        self.optimizer, self.clip, self._after = optimizer, clip, after
        self.updates = 0
        """Since the moments were zero."""
        self.missed: Counter[str] = Counter()
        """By tensor: the updates that passed it over."""
        self.skips_absent = False
        """Whether an update passes over a weight that is frozen or has no gradient, as a bare torch optimizer does."""
        self.cleared: set[ShardedTensor] = set()
        """The tensors whose gradient the script has set to None for the next update."""
        self.overwrites: dict[tuple[ShardedTensor, str], tuple[Tensor, Tensor]] = {}
        """For a weight or moment: positions among its owned rows, and the values that the next update starts from."""
        self._is_updating = False
        self._name = type(optimizer).__name__
        if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
            raise InputError(f"this {self._name} already has state; pass a new one, and use engine.load_checkpoint")

        self._group_of: dict[Tensor | ShardedTensor, int] = {
            parameter: index for index, group in enumerate(optimizer.param_groups) for parameter in group["params"]
        }
        self._layers = [module for module in model.modules() if isinstance(module, AdoptedExperts)]
        for experts in self._layers:
            for name, originals in experts.originals.items():
                # DeepSpeed cuts a group of experts into several equal ones once it is large.
                index, *others = (self._group_of.pop(original, None) for original in originals)
                if any(_settings(optimizer, other) != _settings(optimizer, index) for other in others):
                    raise InputError(f"the experts of a layer must all have {name} in groups with the same settings")
                if index is not None:
                    self._group_of[experts.tensors[name]] = index
        for experts in self._layers:
            experts.on_new_parameters.append(self._list_parameters)
        self._dense = [parameter for parameter in self._group_of if isinstance(parameter, Tensor)]
        if strangers := set(self._dense) - set(model.parameters()):
            raise InputError(f"the optimizer has {len(strangers)} parameters that are not in the model; add them to it")
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._device = next(model.parameters()).device
        self._counter: Callable[[int], Any] = int
        self.moments = self._find_moments()

    def guard(self) -> None:
        """Refuse the script's own calls that would change the optimizer behind the job's back."""
        optimizer = self.optimizer

        def refuse_step(*_: Any) -> None:
            if not self._is_updating:
                raise InputError("optimizer.step() is not supported; call engine.step(), which all ranks commit")

        def refuse_state(_: Any, saved: dict[str, Any]) -> None:
            if saved.get("state"):
                raise InputError(f"optimizer.load_state_dict is not supported with moments: {_HELD_BY_JOB}")

        optimizer.state = _NoState()  # type: ignore[assignment]
        optimizer.register_step_pre_hook(refuse_step)
        optimizer.register_load_state_dict_pre_hook(refuse_state)
        late_group = "optimizer.add_param_group is not supported after initialize; add the group before it"
        vars(optimizer).update(add_param_group=refusal(late_group))

    def learning_rate(self, step: int) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        absent = {tensor.name for tensor in self.cleared} | set(self.frozen()) if self.skips_absent else set()
        rows = [owned for owned in rows if owned.tensor.name not in absent]
        for owned in rows if self.overwrites else ():
            for field, values in zip((WEIGHT, *self.moments), (owned.weight, *owned.moments), strict=True):
                if (overwrite := self.overwrites.get((owned.tensor, field))) is not None:
                    values.index_copy_(0, *overwrite)
        if rows and not math.isclose(divisor, 1, rel_tol=1e-14):
            divide_all([owned.gradient for owned in rows], divisor)
        with in_whole_vectors(rows) as pieces:
            self._step_on(pieces)
        self.updates += 1
        self.missed.update(absent)
        self.cleared = set()
        self._after(step)

    def frozen(self) -> list[str]:
        """The names of the optimizer's weights that take no gradient now."""
        names = [self._names[parameter] for parameter in self._dense if not parameter.requires_grad]
        for experts in self._layers:
            tensors = (experts.tensors[name] for name in sorted(experts.frozen()))
            names += [tensor.name for tensor in tensors if tensor in self._group_of]
        return names

    def freeze(self, names: Collection[str]) -> None:
        """Make `names` the ones that are `frozen`."""
        for parameter in self._dense:
            parameter.requires_grad_(self._names[parameter] not in names)
        for experts in self._layers:
            listed = {name: tensor for name, tensor in experts.tensors.items() if tensor in self._group_of}
            experts.freeze(experts.frozen() - set(listed) | {name for name, t in listed.items() if t.name in names})

    def _step_on(self, rows: Sequence[Owned]) -> None:
        groups: list[_Group] = [group | {"params": []} for group in self.optimizer.param_groups]
        state = {}
        for tensor, weight, gradient, moments in rows:
            if (index := self._group_of.get(tensor, self._group_of.get(tensor.parameter))) is not None:
                groups[index]["params"].append(parameter := _with_gradient(weight, gradient))
                state[parameter] = self._state(self.moments, moments, self.updates - self.missed[tensor.name])
        own = {"param_groups": groups, "state": state}
        with _replaced(self.optimizer, own), _replaced(self, {"_is_updating": True}):
            self.optimizer.step()

    def _list_parameters(self) -> None:
        """Make the optimizer's groups show the experts that this rank has now."""
        listed: list[list[Tensor]] = [[] for _ in self.optimizer.param_groups]
        for parameter in self._dense:
            listed[self._group_of[parameter]].append(parameter)
        for experts in self._layers:
            for name, tensor in experts.tensors.items():
                if tensor in self._group_of:
                    listed[self._group_of[tensor]] += experts.live[name]
        for group, parameters in zip(self.optimizer.param_groups, listed, strict=True):
            group["params"] = parameters

    def _state(self, names: Sequence[str], moments: Sequence[Tensor], updates: int) -> dict[str, Any]:
        return dict(zip(names, moments, strict=True)) | {"step": self._counter(updates)}

    def _find_moments(self) -> list[str]:
        """The names of its state, by trying it. It must do to a row, from zero moments, as it does to the whole."""
        start, *gradients = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0)).to(self._device)
        names: dict[str, None] = {}
        for group in self.optimizer.param_groups:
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
                alike = torch.allclose(torch.cat(rows), whole, rtol=1e-4, atol=1e-5)
            except (KeyError, ValueError, TypeError, RuntimeError, AssertionError):
                alike = False
            if not alike:
                raise InputError(
                    f"the optimizer {self._name} is not supported as it is set up: it must update each element by "
                    "itself from moments that start at zero, as Adam, AdamW, SGD, RMSprop and Adagrad do"
                )
            names |= dict.fromkeys(found)
        return list(names)

    def _try(self, group: _Group, parameters: list[Tensor], state: dict[Tensor, dict[str, Any]]) -> None:
        """A step that the script's hooks and wrappers do not see, and that leaves no trace."""
        unhooked: dict[str, Any] = {"_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}
        groups = [group | {"params": parameters, "lr": 0.1}]
        with _replaced(self.optimizer, vars(self.optimizer) | unhooked | {"param_groups": groups, "state": state}):
            type(self.optimizer).step(self.optimizer)


def _settings(optimizer: torch.optim.Optimizer, index: int | None) -> _Group | None:
    if index is None:
        return None
    return {key: value for key, value in optimizer.param_groups[index].items() if key not in ("params", "param_names")}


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
