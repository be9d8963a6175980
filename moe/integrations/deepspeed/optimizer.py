"""What a DeepSpeed script adds to a torch optimizer's rule: experts that move, freezing, and `safe_set_*`."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from nonuniform.errors import InputError
from nonuniform.state.model import Needs
from nonuniform.state.optimizer import Owned
from nonuniform.state.pieces import PieceTensor
from nonuniform.state.sharded import MASTER, WEIGHT, ReplicatedTensor, ShardedTensor
from nonuniform.state.torch_optimizer import TorchOptimizer


class ClientOptimizer(TorchOptimizer):
    """The optimizer that the script has given to `initialize`, or that DeepSpeed has made for it."""

    FOR_STEP = "call engine.step(), which all ranks commit"
    FOR_STATE = "the job holds the moments; use deepspeed.utils.safe_*, or engine.save_checkpoint and load_checkpoint"
    FOR_GROUP = "after initialize; add the group before it"
    FOR_MUON = "nonuniform.Muon needs the step API"

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, clip: float | None, after: Callable[[int], None]
    ) -> None:
        """`after` is called with the step's number once it is applied, as a part of its commit."""
        self._after = after
        self.updates = 0
        """Since the moments were zero."""
        self.missed: Counter[str] = Counter()
        """By tensor: the updates that passed it over."""
        self.skips_absent = False
        """Whether an update passes over a weight that is frozen or has no gradient, as a bare torch optimizer does."""
        self.follows_model = False
        """Whether an update of pieces starts from the model's float32 weights, which the script may have changed."""
        self.cleared: set[ShardedTensor] = set()
        """The tensors whose gradient the script has set to None for the next update."""
        self.overwrites: dict[tuple[ShardedTensor, str], tuple[Tensor, Tensor]] = {}
        """For a weight or moment: positions among its owned rows, and the values that the next update starts from."""
        self._layers = [module for module in model.modules() if isinstance(module, AdoptedExperts)]
        super().__init__(optimizer, model, clip, next(model.parameters()).device)
        self.moments = list(dict.fromkeys(name for names in self._moments for name in names))
        """Those of all groups. Every weight has them all, as the checkpoints do."""
        for experts in self._layers:
            experts.on_new_parameters.append(self._list_parameters)

    def needs(self, tensor: ShardedTensor) -> Needs:
        return Needs(self.moments)

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        absent = {tensor.name for tensor in self.cleared} | set(self.frozen()) if self.skips_absent else set()
        rows = [owned for owned in rows if owned.tensor.name not in absent]
        for owned in rows if self.follows_model else ():
            _take_model_values(owned)
        for owned in rows if self.overwrites else ():
            for field, values in zip((WEIGHT, *self.moments), (owned.weight, *owned.moments), strict=True):
                if (overwrite := self.overwrites.get((owned.tensor, field))) is not None:
                    values.index_copy_(0, *overwrite)
        self._step_on(rows, divisor, self.updates, self.missed)
        self.updates += 1
        self.missed.update(absent)
        self.cleared = set()
        self._after(step)

    def frozen(self) -> list[str]:
        """The names of the optimizer's weights that take no gradient now."""
        names = [self._names[parameter] for parameter in self._parameters if not parameter.requires_grad]
        for experts in self._layers:
            tensors = (experts.tensors[name] for name in sorted(experts.frozen()))
            names += [tensor.name for tensor in tensors if tensor in self._group_of]
        return names

    def freeze(self, names: Collection[str]) -> None:
        """Make `names` the ones that are `frozen`."""
        for parameter in self._parameters:
            parameter.requires_grad_(self._names[parameter] not in names)
        for experts in self._layers:
            listed = {name: tensor for name, tensor in experts.tensors.items() if tensor in self._group_of}
            experts.freeze(experts.frozen() - set(listed) | {name for name, t in listed.items() if t.name in names})

    def _find_groups(self) -> dict[Tensor | ShardedTensor, int]:
        optimizer, group_of = self.optimizer, super()._find_groups()
        for experts in self._layers:
            for name, originals in experts.originals.items():
                # DeepSpeed cuts a group of experts into several equal ones once it is large.
                index, *others = (group_of.pop(original, None) for original in originals)
                if any(_settings(optimizer, other) != _settings(optimizer, index) for other in others):
                    raise InputError(f"the experts of a layer must all have {name} in groups with the same settings")
                if index is not None:
                    group_of[experts.tensors[name]] = index
        return group_of

    def _group(self, tensor: ShardedTensor) -> int | None:
        return super()._group(tensor.whole if isinstance(tensor, PieceTensor) else tensor)

    def _list_parameters(self) -> None:
        """Make the optimizer's groups show the experts that this rank has now."""
        listed: list[list[Tensor]] = [[] for _ in self.optimizer.param_groups]
        for parameter in self._parameters:
            listed[self._group_of[parameter]].append(parameter)
        for experts in self._layers:
            for name, tensor in experts.tensors.items():
                if tensor in self._group_of:
                    listed[self._group_of[tensor]] += experts.live[name]
        for group, parameters in zip(self.optimizer.param_groups, listed, strict=True):
            group["params"] = parameters


def _take_model_values(owned: Owned) -> None:
    pieces = owned.tensor
    if isinstance(pieces, PieceTensor) and isinstance(pieces.whole, ReplicatedTensor) and MASTER not in pieces.fields:
        own = (pieces.fields[WEIGHT].row_of >= 0).nonzero()[0]
        owned.weight.copy_(pieces.part_of(pieces.whole.fields[WEIGHT].values, own))


def _settings(optimizer: torch.optim.Optimizer, index: int | None) -> dict[str, Any] | None:
    if index is None:
        return None
    return {key: value for key, value in optimizer.param_groups[index].items() if key not in ("params", "param_names")}
