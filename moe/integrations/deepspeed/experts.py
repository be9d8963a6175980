"""The experts that DeepSpeed built, as units that a job can place."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from moe.architecture import ExpertParallel
from moe.layers.experts import ExpertSet
from moe.placement import ExpertPolicy
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.partition.placement import Placement
from nonuniform.state.layers import find_layers
from nonuniform.state.sharded import WEIGHT, Init, ShardedTensor

Marker = Callable[[ShardedTensor, Ints, Tensor], Mapping[str, Any]]
"""A weight, some of its units and the parameter that stands for them -> attributes for that parameter"""


class _Replaced(nn.Parameter):
    """An expert's parameter that the model no longer has. A script's old list of them must not pass for the model."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(
            "the script uses an expert's parameter from an old list, but initialize and every move of the experts make "
            "them anew; call model.parameters() each time"
        )

    def _set_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._refuse()

    grad = property(_refuse, _set_gradient)
    requires_grad = property(lambda _: False, _refuse)
    requires_grad_ = _refuse  # type: ignore[assignment]
    _hp_mapping = property(_refuse)  # `safe_*` looks for it.


class AdoptedExperts(ExpertSet):
    """`forward` takes [rows, hidden], ordered as `ids` with `sizes` rows each, and gives [rows, hidden]."""

    def __init__(self, count: int, policy: ExpertPolicy, built: Mapping[str, Sequence[Tensor]]) -> None:
        """`built[name]` has that weight of each expert that DeepSpeed made on this rank."""
        super().__init__(count, policy)
        self.built = dict(built)
        self.shapes = {name: rows[0].shape for name, rows in built.items()}
        self.originals: dict[str, list[Tensor]] = {name: list(rows) for name, rows in built.items()}
        """The parameters by which the script's optimizer knows each weight."""
        for name, (first, *_) in built.items():
            shape = first.shape or (1,)
            self.tensors[name] = ShardedTensor(count, shape, first.dtype, Init(), False, first.requires_grad)
            self.tensors[name].on_rows = partial(self._follow_rows, name)
        self.work_per_row = sum(tensor.unit_size for tensor in self.tensors.values())
        self.live: dict[str, list[Tensor]] = {name: [] for name in built}
        """The parameters that stand for each weight now. They are made anew when experts move."""
        self._frozen = {name for name, tensor in self.tensors.items() if not tensor.trainable}
        self._markers: list[Marker] = []
        self._bound: list[Any] = []
        self.on_new_parameters: list[Callable[[], None]] = []

    def set_trained(self, name: str, trained: bool) -> None:
        """Before there is a job: whether the weight gets optimizer state, be it frozen now or not."""
        self.tensors[name].set_trainable(trained)
        self._frozen |= set() if trained else {name}

    def frozen(self) -> set[str]:
        """The names of the weights that take no gradient now."""
        for name, parameters in self.live.items():
            flags = {parameter.requires_grad for parameter in parameters}
            if len(flags) > 1:
                raise InputError(f"{self.name}: freeze {name} in all experts of the layer or in none, as experts move")
            if flags:
                self._frozen = self._frozen - {name} if flags.pop() else self._frozen | {name}
        return self._frozen

    def freeze(self, names: Collection[str]) -> None:
        """Make `names` the ones that are `frozen`."""
        self._frozen = set(names)
        for name, parameters in self.live.items():
            for parameter in parameters:
                parameter.requires_grad_(name not in names)

    def mark_parameters(self, marker: Marker) -> None:
        """Set attributes on the `live` parameters, now and whenever they are made anew."""
        self._markers.append(marker)
        self._mark(marker)

    def rearrange(self, computing: Placement, holders: Placement, owners: Placement, rank: int) -> None:
        super().rearrange(computing, holders, owners, rank)
        self._renew_parameters()

    def release(self) -> None:
        """Free DeepSpeed's own experts, to which the script may still refer."""
        self.built = {}
        for originals in self.originals.values():
            for original in originals:
                original.data = original.new_empty(0)
                if isinstance(original, nn.Parameter):
                    original.__class__ = _Replaced

    def stock_keys(self, expert: int | str) -> dict[str, str]:
        """Each key of this expert in a stock checkpoint, with the name of its weight here."""
        raise NotImplementedError

    def live_parts(self, tensor: ShardedTensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each `live` parameter of `tensor`, with its part of `rows` [held, *unit_shape]."""
        (parameters,) = (self.live[name] for name, each in self.tensors.items() if each is tensor)
        parts = rows[: sum(sizes := [len(units) for units in self._units()])].split(sizes) if parameters else []
        return [(parameter, part.view_as(parameter)) for parameter, part in zip(parameters, parts, strict=True)]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise InputError("a model with experts cannot be copied or pickled after initialize; use its state_dict()")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *more: Any) -> None:
        """Some of the experts would be a stock rank's, numbered from 0, or this rank's from before a move."""
        given = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        keys = {expert: self.stock_keys(expert) for expert in self.ids.tolist()}
        lacking = [e for e, own in keys.items() if not given & {key.removeprefix(f"{self.name}.") for key in own}]
        if given and lacking:
            raise InputError(
                f"load_state_dict has no values for experts {lacking} of {self.name}. After initialize, experts have "
                "their global numbers and may move between ranks; load the weights before it, or use "
                "engine.save_checkpoint and load_checkpoint"
            )
        super()._load_from_state_dict(state_dict, prefix, *more)

    def _renew_parameters(self) -> None:
        """Make the `live` parameters anew, unless they stand for the same rows as before."""
        if (
            bound := [self.ids.tolist(), self.held.tolist(), *map(self._identity, self.tensors.values())]
        ) == self._bound:
            return
        frozen, old = self.frozen(), {parameter for parameters in self.live.values() for parameter in parameters}
        self._bound, self.live = bound, self._make_parameters()
        for parameter in old.difference(*self.live.values()):
            parameter.__class__ = _Replaced
        self.freeze(frozen)
        for marker in self._markers:
            self._mark(marker)
        for notify in self.on_new_parameters:
            notify()

    def _mark(self, marker: Marker) -> None:
        for name, parameters in self.live.items():
            for parameter, units in zip(parameters, self._units(), strict=False):
                vars(parameter).update(marker(self.tensors[name], units, parameter))

    def _identity(self, tensor: ShardedTensor) -> int:
        """It changes when the `live` parameters of `tensor` are outdated."""
        return tensor.parameter.data_ptr() if tensor.pieces is None else id(tensor.parameter)

    def _follow_rows(self, name: str) -> None:
        """The job has fetched or dropped the rows of a weight that it keeps in pieces."""
        if self._bound:
            self._renew_parameters()

    def _units(self) -> list[Ints]:
        """The experts that each `live` parameter of a weight stands for."""
        return [self.held]

    def _make_parameters(self) -> dict[str, list[Tensor]]:
        for name, tensor in self.tensors.items():
            self.register_parameter(name, tensor.parameter)  # So that `model.parameters()` is whole.
        return {name: [tensor.parameter] for name, tensor in self.tensors.items()}


class ModuleExperts(AdoptedExperts):
    """The user's own module, once for each expert that this rank works on. Its tensors are views of the rows."""

    def __init__(self, count: int, policy: ExpertPolicy, modules: Sequence[nn.Module], group_name: str) -> None:
        states = [_tensors(module) for module in modules]
        if len({tuple((key, t.shape, t.requires_grad) for key, t in state.items()) for state in states}) > 1:
            raise InputError("the experts of one MoE layer must have the same tensors, and the same ones frozen")
        first_key = {id(tensor): key for key, tensor in reversed(states[0].items())}
        names = {key: first_key[id(tensor)] for key, tensor in states[0].items()}  # Tied weights have one name.
        super().__init__(count, policy, {name: [state[name] for state in states] for name in names.values()})
        self._names, self._group_name = names, group_name
        self._template = [modules[0]]  # In a list, so as not to become a submodule.
        self._awaited: dict[str, set[int]] = {name: set() for name in self.tensors}
        self.deepspeed_experts = nn.Sequential()
        """Indexed from 0, as stock's list is, but named by global expert number."""

    def forward(self, rows: Tensor, sizes: Ints) -> Tensor:
        self.await_arrival()
        outputs = []
        for row, (expert, part) in enumerate(zip(self.deepspeed_experts, rows.split(sizes.tolist()), strict=True)):
            if len(part):  # A user's module may not take an empty input.
                output = expert(part[None, None])  # Stock's is [ranks, 1, rows, hidden].
                outputs.append((output[0] if isinstance(output, tuple) else output).reshape(part.shape))
                for awaited in self._awaited.values() if torch.is_grad_enabled() else ():
                    awaited.add(row)
        if outputs:
            return torch.cat(outputs).to(rows.dtype)
        # Backward must pass through here if it does so on the ranks that had rows.
        trained = torch.is_grad_enabled() and len(self.frozen()) < len(self.tensors)
        return rows if rows.requires_grad else rows.detach().requires_grad_(trained)

    def stock_keys(self, expert: int | str) -> dict[str, str]:
        return {f"{self.name}.deepspeed_experts.{expert}.{key}": name for key, name in self._names.items()}

    def _units(self) -> list[Ints]:
        return list(self.ids[:, np.newaxis])

    def _identity(self, tensor: ShardedTensor) -> int:
        return tensor.parameter.data_ptr() if tensor.pieces is None else 0

    def _follow_rows(self, name: str) -> None:
        for row, module in enumerate(self.deepspeed_experts):
            attrgetter(name)(module).data = self._view(name, row)

    def _view(self, name: str, row: int) -> Tensor:
        """NaN, and without memory, until the job has fetched that expert."""
        rows = self.tensors[name].fields[WEIGHT]
        if rows.row_of[self.ids[row]] != row:
            return rows.values.new_full((), math.nan if rows.values.is_floating_point() else 0).expand(
                self.shapes[name]
            )
        return rows.values.data[row].view(self.shapes[name])

    def _make_parameters(self) -> dict[str, list[Tensor]]:
        modules = OrderedDict((str(expert), self._module(row)) for row, expert in enumerate(self.ids))
        self.deepspeed_experts = nn.Sequential(modules)
        names = (name for name, (first, *_) in self.originals.items() if isinstance(first, nn.Parameter))
        return {name: [module.get_parameter(name) for module in modules.values()] for name in names}

    def _module(self, row: int) -> nn.Module:
        substitutes: dict[int, Any] = {}
        for name, tensor in self.tensors.items():
            original = self.originals[name][0]
            view = self._view(name, row)
            if isinstance(original, nn.Parameter):
                view = nn.Parameter(view, tensor.trainable)
                vars(view).update(allreduce=False, group_name=self._group_name)  # For DeepSpeed's `is_moe_param`.
                if tensor.trainable:
                    view.register_post_accumulate_grad_hook(partial(self._collect, name, row))
            substitutes[id(original)] = view
        return copy.deepcopy(self._template[0], substitutes).train(self.training)

    def _collect(self, name: str, row: int, parameter: Tensor) -> None:
        tensor, awaited = self.tensors[name], self._awaited[name]
        assert parameter.grad is not None
        tensor.gradient_rows().values[row].add_(parameter.grad)
        parameter.grad = None
        awaited.discard(row)
        if not awaited:
            tensor.on_gradient(tensor)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def prepare_for_sharding(model: nn.Module, parallel: ExpertParallel) -> None:
    """Tell FSDP which experts to leave alone, and that the others are fetched with their gates."""
    # With no more EP groups than owners, sharding would save nothing, and only add traffic.
    groups, copies = parallel.capacity // (parallel.ep or 1), parallel.state_copies
    is_resident = groups <= copies or (parallel.expert_copies or 0) > copies
    layered = {inner for layer in find_layers(model) for inner in layer.modules()}
    for parent in model.modules():
        for experts in (child for child in parent.children() if isinstance(child, AdoptedExperts)):
            # A forward may change a buffer, which the next fetch would undo.
            has_buffers = not all(isinstance(first, nn.Parameter) for first, *_ in experts.originals.values())
            experts.is_resident = is_resident or has_buffers
            if experts not in layered:
                vars(parent)["fsdp_layer"] = True
