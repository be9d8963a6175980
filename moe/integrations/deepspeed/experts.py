"""The experts that DeepSpeed built, as units that a job can place."""

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe.layers.experts import ExpertSet
from moe.placement import ExpertPolicy
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.partition.placement import Placement
from nonuniform.state.sharded import WEIGHT, Init, ShardedTensor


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
        self.work_per_row = sum(tensor.unit_size for tensor in self.tensors.values())

    def release(self) -> None:
        """Free DeepSpeed's own experts, to which the script may still refer."""
        self.built = {}
        for originals in self.originals.values():
            for original in originals:
                original.data = original.new_empty(0)

    def stock_keys(self, expert: int) -> dict[str, str]:
        """Each key of this expert in a stock checkpoint, with the name of its weight here."""
        raise NotImplementedError

    def live_parameters(self, name: str) -> list[Tensor]:
        """What stands for the weight in the optimizer's groups now."""
        return [self.tensors[name].parameter]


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
        self._bound: list[Any] = []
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
        trained = torch.is_grad_enabled() and any(tensor.trainable for tensor in self.tensors.values())
        return rows if rows.requires_grad else rows.detach().requires_grad_(trained)

    def rearrange(self, computing: Placement, holders: Placement, owners: Placement, rank: int) -> None:
        super().rearrange(computing, holders, owners, rank)
        bound = [self.ids.tolist(), self.held.tolist(), *(t.parameter.data_ptr() for t in self.tensors.values())]
        if bound != self._bound:
            self._bound = bound
            modules = OrderedDict((str(expert), self._module(row)) for row, expert in enumerate(self.ids))
            self.deepspeed_experts = nn.Sequential(modules)

    def stock_keys(self, expert: int) -> dict[str, str]:
        return {f"{self.name}.deepspeed_experts.{expert}.{key}": name for key, name in self._names.items()}

    def live_parameters(self, name: str) -> list[Tensor]:
        return [module.get_parameter(name) for module in self.deepspeed_experts]

    def _module(self, row: int) -> nn.Module:
        substitutes: dict[int, Any] = {}
        for name, tensor in self.tensors.items():
            original = self.originals[name][0]
            view = tensor.fields[WEIGHT].values.data[row].view(self.shapes[name])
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
