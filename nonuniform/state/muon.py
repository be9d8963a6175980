"""Muon for the hidden matrices, and AdamW for the other weights. See docs/optimizers.md."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.partition.plan import Plan
from nonuniform.state.matrices import WholeMatrices, matrix_shape
from nonuniform.state.model import ModelState, Needs
from nonuniform.state.optimizer import AdamW, Owned, Rule
from nonuniform.state.piece_matrices import PieceMatrices
from nonuniform.state.pieces import PieceTensor
from nonuniform.state.sharded import ReplicatedTensor, Shard, ShardedTensor

MOMENTUM = "momentum_buffer"
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's, which `torch.optim.Muon` has too."""
_LEAST_NORM = 1e-7
Adjustment = Literal["match_rms_adamw", "original"]


@dataclass(frozen=True, eq=False)
class Muon:
    """The update of `torch.optim.Muon` for each whole hidden matrix, and fused AdamW for the other weights.

    Args:
        lr: The learning rate: a number, or a function of the step, from 1.
        betas: AdamW's decay rates.
        eps: AdamW's epsilon.
        weight_decay: Decoupled weight decay, for both. Ordinary parameters that are vectors are not decayed.
        clip: The most that the gradient's global norm may be, or None for no limit.
        matrices: The model's ordinary parameters that are hidden matrices. A `Shard` declares its own.
        matrix_lr: Replaces `lr` for the matrices.
        momentum: The decay rate of their momentum.
        nesterov: Whether the momentum is Nesterov's.
        adjust_lr_fn: Multiplies a matrix's rate by 0.2 sqrt(max(outputs, inputs)), so that AdamW's rates suit it, or,
            if `original`, by sqrt(max(1, outputs / inputs)).
        ns_steps: The number of Newton-Schulz iterations.
        ns_dtype: The type that they compute in. The default is the weight's, but float32 for float16.
        earlier_steps: As for `AdamW`.
    """

    lr: float | Callable[[int], float] = 1e-3
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float | None = 1.0
    matrices: Iterable[Tensor] | None = None
    matrix_lr: float | Callable[[int], float] | None = None
    momentum: float = 0.95
    nesterov: bool = True
    adjust_lr_fn: Adjustment = "match_rms_adamw"
    ns_steps: int = 5
    ns_dtype: torch.dtype | None = None
    earlier_steps: int = 0

    def __post_init__(self) -> None:
        if not (callable(self.lr) or isinstance(self.lr, int | float)):
            raise InputError("Muon's first argument is the learning rate; pass parameters as `matrices`")
        if self.adjust_lr_fn not in get_args(Adjustment):
            raise InputError(f"adjust_lr_fn is {self.adjust_lr_fn!r}; it must be one of {get_args(Adjustment)}")
        if not 0 <= self.momentum < 1:
            raise InputError(f"momentum is {self.momentum}; it must be at least 0, and below 1")
        if self.ns_steps < 1:
            raise InputError(f"ns_steps is {self.ns_steps}; it must be at least 1")
        if self.ns_dtype not in (None, torch.bfloat16, torch.float32, torch.float64):
            raise InputError(f"ns_dtype is {self.ns_dtype}; it must be bfloat16, float32 or float64")
        if self.matrices is not None:
            object.__setattr__(self, "matrices", tuple(self.matrices))


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """[matrices, outputs, inputs]: move each one's singular values near 1, by Newton-Schulz iterations."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if is_tall else wide


class MuonRule(Rule):
    """`Muon` for one model. It finds the directions before the vote, from a momentum that it does not yet store."""

    def __init__(self, muon: Muon, model: nn.Module) -> None:
        self._muon, self.clip = muon, muon.clip
        self._adamw = AdamW(muon.lr, muon.betas, muon.eps, muon.weight_decay, earlier_steps=muon.earlier_steps)
        self._listed = set(muon.matrices or ())
        _check_matrices(muon, model)
        self._whole: WholeMatrices | None = None
        self._directions: dict[ShardedTensor, Tensor] = {}

    def needs(self, tensor: ShardedTensor) -> Needs:
        if self._is_matrix(tensor):
            return Needs([MOMENTUM], self._dtype(tensor).itemsize)
        return Needs(self._adamw.moments)

    def learning_rate(self, step: int) -> float:
        return self._adamw.learning_rate(step)

    def prepare(self, state: ModelState, plan: Plan, mesh: Mesh, divisor: float) -> None:
        if self._whole is None:
            weights = {t: (shard, self._dtype(t)) for shard, t in state.tensors() if MOMENTUM in t.moments}
            self._in_pieces = PieceMatrices({t: weights.pop(t) for t in list(weights) if isinstance(t, PieceTensor)})
            self._whole = WholeMatrices(weights, mesh)
        with mesh.meter.doing("optimizer"):
            self._whole.route(plan.owners)
        iterate = partial(orthogonalise, steps=self._muon.ns_steps)
        read = partial(self._next_momentum, divisor=divisor)
        self._directions = self._whole.apply(read, iterate) | self._in_pieces.apply(read, iterate, mesh)

    def abandon(self) -> None:
        self._whole, self._directions = None, {}

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        muon, directions, self._directions = self._muon, self._directions, {}
        self._adamw.update([owned for owned in rows if MOMENTUM not in owned.tensor.moments], step, divisor)
        rate = muon.lr if muon.matrix_lr is None else muon.matrix_lr
        rate = rate(step) if callable(rate) else rate
        for tensor, weight, gradient, (momentum,) in (owned for owned in rows if MOMENTUM in owned.tensor.moments):
            # Each operation rounds once. A fused one may round by a value's place, which differs between the owners.
            momentum.mul_(muon.momentum).add_(gradient.mul_((1 - muon.momentum) / divisor))
            change = gradient.copy_(directions.pop(tensor)).mul_(rate * self._adjustment(tensor))
            weight.mul_(1 - rate * muon.weight_decay * tensor.decay).sub_(change)

    def _next_momentum(self, tensor: ShardedTensor, units: Ints, divisor: float) -> Tensor:
        """[units, *unit_shape]: what this step orthogonalises."""
        gradient = tensor.gradient_rows().read(units) / divisor
        momentum = tensor.fields[MOMENTUM].read(units).lerp(gradient, 1 - self._muon.momentum)
        return gradient.lerp_(momentum, self._muon.momentum) if self._muon.nesterov else momentum

    def _adjustment(self, tensor: ShardedTensor) -> float:
        outputs, inputs = matrix_shape(tensor.whole if isinstance(tensor, PieceTensor) else tensor)
        if self._muon.adjust_lr_fn == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(outputs, inputs))

    def _is_matrix(self, tensor: ShardedTensor) -> bool:
        if isinstance(tensor, ReplicatedTensor):
            return tensor.matrix is not None or tensor.parameter in self._listed
        if tensor.matrix is None:
            raise InputError(
                f"Muon cannot tell whether {tensor.name} is a hidden matrix; "
                "pass matrix='rows', 'columns', 'unit' or 'none' to the Shard.add that declares it"
            )
        return tensor.matrix != "none"

    def _dtype(self, tensor: ShardedTensor) -> torch.dtype:
        return self._muon.ns_dtype or (torch.float32 if tensor.dtype == torch.float16 else tensor.dtype)


def _check_matrices(muon: Muon, model: nn.Module) -> None:
    """Nothing tells a hidden `nn.Linear` from an output layer or a router, so the script has to."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    for parameter in muon.matrices or ():
        if parameter not in names:
            raise InputError("Muon's `matrices` has something that is not a parameter of the model")
        if parameter.dim() != 2 or not parameter.numel():
            raise InputError(
                f"Muon's `matrices` has {names[parameter]}, of shape {list(parameter.shape)}; "
                "list only ordinary parameters with two dimensions, since a Shard declares its own"
            )
    if muon.matrices is not None:
        return
    modules = list(model.modules())
    declared = {module.get_parameter(name) for module in modules for name in getattr(module, "hidden_matrices", ())}
    unknown = [module.weight for module in modules if isinstance(module, nn.Linear) and module.weight not in declared]
    if not any(isinstance(module, Shard) for module in modules) and not declared:
        unknown = [parameter for parameter in names if parameter.dim() == 2]
    if unknown := [parameter for parameter in unknown if parameter.requires_grad and parameter in names]:
        raise InputError(
            f"Muon cannot tell whether {names[unknown[0]]} is a hidden matrix; "
            "pass those that are as Muon(matrices=[...]), which leaves the other ordinary parameters to AdamW"
        )
