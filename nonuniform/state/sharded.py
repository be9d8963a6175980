"""This rank's part of a set of units: one contiguous tensor per weight, with a row per unit."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nonuniform import cpu
from nonuniform.errors import InputError
from nonuniform.partition.layout import PARTS, Ints, Mask, Scope
from nonuniform.partition.placement import Placement
from nonuniform.partition.policy import Policy
from nonuniform.partition.units import spread
from nonuniform.state.rows import Rows

if TYPE_CHECKING:
    from nonuniform.state.pieces import PieceTensor

WEIGHT, MASTER = "weight", "master"
Term = tuple[int, Tensor, Tensor]
"""`start, left, right`: `left @ right` is a gradient, taken as a matrix of all its rows, from row `start` on."""
Matrix = Literal["rows", "columns", "unit", "none"]
"""How a weight's units make up hidden matrices; see `Shard.add`."""


@dataclass(frozen=True)
class Init:
    """A normal distribution to draw a weight from.

    Args:
        std: Its standard deviation. With 0, the weight is a constant.
        mean: Its mean.
    """

    std: float = 0.0
    mean: float = 0.0


class Tally(nn.Module):
    """Counts that are summed over all ranks in each training step. An aborted step leaves no trace."""

    def __init__(self, size: int, on_commit: Callable[[Tensor], None] | None = None) -> None:
        super().__init__()
        self.size, self.on_commit = size, on_commit
        self.partial = torch.zeros(size, dtype=torch.float64)
        self.total = np.zeros(size)
        """Of the last committed step."""

    def add(self, counts: Tensor) -> None:
        self.partial += counts


class ShardedTensor:
    """One weight of a set of units, with its gradient and optimizer state."""

    def __init__(
        self, count: int, unit_shape: Sequence[int], dtype: torch.dtype, init: Init, decay: bool, trainable: bool
    ) -> None:
        self.name = ""
        self.aliases: list[str] = []
        """Its other names in the model, if it is tied."""
        self.count, self.unit_shape, self.dtype = count, tuple(unit_shape), dtype
        self.init, self.decay = init, decay
        self.set_trainable(trainable)
        self.matrix: Matrix | None = None
        self.fused = 1
        """Both as for `Shard.add`."""
        self.handle: Tensor | None = None
        """What stands for it in `model.parameters()`."""
        self.moments: tuple[str, ...] = ()
        """The names of its optimizer state."""
        self.fields: dict[str, Rows] = {}
        """The weight has a row for each unit held; the master weight and moments for each unit owned."""
        self.parameter = nn.Parameter(torch.empty(0, *unit_shape, dtype=dtype), trainable)
        self.gradient: Tensor | None = None
        """Summed over this attempt's backward passes, in the state's precision. Rows as the weight's."""
        self.on_gradient: Callable[[ShardedTensor], None] = lambda tensor: None
        self.pieces: PieceTensor | None = None
        """Under FSDP, what keeps its state. It then has rows only while its layer runs."""
        self.before_use: Callable[[], None] = lambda: None
        """Under FSDP, it fetches a weight that is used outside its layer."""
        self.on_rows: Callable[[], None] = lambda: None
        """Under FSDP, it is called when the weight's rows have been shown or hidden."""
        self.last_turn = 0
        """Under FSDP, the last place in backward for its gradient, which is then sent; see `reserve_turn`."""
        self._hook: RemovableHandle | None = None
        self._may_share_memory = False
        """Whether `gradient` is autograd's own tensor, which may be a view of another gradient."""
        self._unwritten: Mask | None = None
        """The rows of the gradient, as a matrix, that hold nothing yet and stand for zeros."""

    @property
    def unit_size(self) -> int:
        return math.prod(self.unit_shape)

    @property
    def is_buffer(self) -> bool:
        """A buffer may change in forward, and so differ between ranks."""
        return not isinstance(self.parameter, nn.Parameter)

    @property
    def exact(self) -> Rows:
        """The weight at its best precision."""
        return self.fields.get(MASTER) or self.fields[WEIGHT]

    def set_trainable(self, trainable: bool) -> None:
        """Before `allocate`: whether it gets a gradient and optimizer state."""
        self.trainable = trainable
        self.state_dtype = torch.promote_types(self.dtype, torch.float32) if trainable else self.dtype

    def allocate(self, device: torch.device, moments: Sequence[str]) -> None:
        """Start with no units."""
        if self.handle is not None and not self.handle.is_meta:
            self.handle.data = self.handle.data.to(device)
        dtypes = {WEIGHT: self.dtype}
        if self.trainable:
            self.moments = tuple(moments)
            masters = [MASTER] if self.state_dtype != self.dtype else []
            dtypes |= dict.fromkeys([*masters, *moments], self.state_dtype)
        for field, dtype in dtypes.items():
            self.fields[field] = Rows(
                torch.empty(0, *self.unit_shape, dtype=dtype, device=device), np.full(self.count, -1)
            )
        self._bind()

    def rearrange(self, held: Ints, owned: Ints) -> None:
        """Keep the rows that stay and make room for new ones, one field at a time to bound memory."""
        for field in self.fields:
            rows = self.fields[field].rearranged(held if field == WEIGHT else owned)
            if field != WEIGHT:
                self.fields[field] = rows
            elif rows is not self.fields[WEIGHT]:
                self.bind(rows)

    def bind(self, weight: Rows) -> None:
        """Replace the weight's rows."""
        self.fields[WEIGHT] = weight
        self._bind()

    def gradient_rows(self) -> Rows:
        weight = self.fields[WEIGHT]
        self._zero_unwritten()
        if self.gradient is None:
            self.gradient = torch.zeros_like(weight.values, dtype=self.state_dtype)
        return Rows(self.gradient, weight.row_of)

    def exclusive_gradient_rows(self) -> Rows:
        """`gradient_rows`, in memory that nothing else uses, so that they can be summed in place during backward."""
        if self._may_share_memory and self.gradient is not None:
            self.gradient = self.gradient.clone()
        self._may_share_memory = False
        return self.gradient_rows()

    def add_to_gradient(self, terms: Iterable[Term]) -> None:
        """Add products to the step's gradient. A row's first one overwrites it, so that nothing is zeroed for it."""
        for start, left, right in terms:
            if self.gradient is None:
                self.gradient = torch.empty_like(self.fields[WEIGHT].values, dtype=self.state_dtype)
                self._unwritten = np.ones(self.gradient.shape[:-1].numel(), bool)
            rows = slice(start, start + len(left))
            first = self._unwritten is not None and self._unwritten[rows].all()
            if self._unwritten is not None and not first and self._unwritten[rows].any():
                self._zero_unwritten()
            add_product(self.gradient.flatten(0, -2)[rows], left, right, overwrite=bool(first))
            if self._unwritten is not None:
                self._unwritten[rows] = False

    @property
    def collects(self) -> bool:
        """Whether backward adds to `gradient`, as it does in a job."""
        return self._hook is not None

    def release(self) -> None:
        """Let backward leave the gradient in the parameter again, as it does outside a job."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _bind(self) -> None:
        # A new leaf, because a graph that the caller still holds remembers the old one's shape.
        # `.data` has its own version counter, so rows may arrive while autograd has saved others.
        self.parameter = nn.Parameter(self.fields[WEIGHT].values.data, self.trainable)
        self._watch()

    def _watch(self) -> None:
        if self.trainable:
            self._hook = self.parameter.register_post_accumulate_grad_hook(self._collect)

    def _collect(self, parameter: Tensor) -> None:
        """Backward calls it after the weight's last use. `grad` is None if all uses went through `add_to_gradient`."""
        self._take_grad(parameter)
        self.on_gradient(self)

    def _take_grad(self, parameter: Tensor) -> None:
        self._zero_unwritten()
        if parameter.grad is not None:
            gradient, parameter.grad = parameter.grad.reshape(self.fields[WEIGHT].values.shape), None
            if self.gradient is None:
                self.gradient = gradient.to(self.state_dtype).contiguous()
                self._may_share_memory = self.gradient is gradient
            else:
                self.gradient += gradient

    def _zero_unwritten(self) -> None:
        if self._unwritten is not None and self.gradient is not None and self._unwritten.any():
            edges = np.flatnonzero(np.diff(self._unwritten, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2).tolist():
                self.gradient.flatten(0, -2)[start:end].zero_()
        self._unwritten = None


def can_widen(factor: Tensor) -> bool:
    """Whether its device has products of 16-bit factors with a float32 result, as GPUs do from Ampere on."""
    return factor.is_cuda and torch.cuda.get_device_capability(factor.device)[0] >= 8


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """`total += left @ right`, or `=`. On a GPU the product itself adds to a float32 `total`, whatever its factors."""
    if not total.numel():
        return
    if total.dtype == left.dtype and not cpu.suits_onednn(left, right):
        total.addmm_(left, right, beta=int(not overwrite))
    elif left.numel() and can_widen(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not overwrite), out=total)
    elif overwrite:
        total.copy_(cpu.matmul(left, right))
    else:
        total += cpu.matmul(left, right)


class Shard(nn.Module):
    """A set of `count` units in a model. A `Job` decides which of them this rank has.

    Declare the weights with `add`. In forward, `shard[name]` is that weight for the units in `ids`.
    In `parameters()`, an empty parameter stands for each weight, so that it can be frozen or given to an optimizer.

    Args:
        count: The number of units.
        scope: Which ranks hold one whole set between them. With `ATTENTION`, `MLP` or `VOCABULARY`, that follows
            `parallel.degrees`, and the layer must gather and sum with `tokens.within(shard)`.
        policy: Chooses each rank's units. The default spreads them in proportion to speed.
        follows: A set that decides the placement instead, as query heads do for key heads.
        copies: The failure domains that should hold each unit.
        load: Counts the work of each unit, for the policy.
    """

    computing: Placement
    """The ranks that compute with each unit in this step."""
    workers = property(lambda self: np.asarray(self.computing))  # The released name and form.

    def __init__(
        self,
        count: int,
        scope: Scope = Scope.REPLICA,
        *,
        policy: Policy = spread,
        follows: "Shard | None" = None,
        copies: int = 2,
        load: Tally | None = None,
    ) -> None:
        super().__init__()
        self.count, self.policy, self.copies = count, policy, copies
        self.part = scope if scope in PARTS else None
        """Which of `parallel.degrees` applies to it. A job then narrows its `scope`."""
        self.scope = scope if self.part is None else Scope.REPLICA
        self.has_view = False
        """Whether its layer has called `TokenSlice.within` for it."""
        self.followed = [] if follows is None else [follows]  # In a list, so as not to become a submodule.
        self.load = load
        """Work per unit, for the policy."""
        self.name = ""
        self.layer: int | None = None
        """As in `UnitSet`."""
        self.tensors: dict[str, ShardedTensor] = {}
        self.ids = self.held = self.owned = np.empty(0, np.int64)
        """The units that this rank computes with, holds (the former first), and updates."""
        self.is_resident = False
        """Set it before there is a job, to keep the state with the ranks that compute with it even under FSDP."""
        self.await_arrival: Callable[[], None] = lambda: None
        self._handle_keys: dict[str, str] = {}
        self.register_state_dict_post_hook(_leave_out_handles)
        self.register_load_state_dict_pre_hook(_supply_handles)

    def add(
        self,
        name: str,
        unit_shape: Sequence[int],
        dtype: torch.dtype,
        init: Init,
        decay: bool = True,
        *,
        matrix: Matrix | None = None,
        fused: int = 1,
    ) -> ShardedTensor:
        """Declare a weight.

        Args:
            name: Its key in this set, and the end of its name in checkpoints.
            unit_shape: The shape of one unit's part.
            dtype: Its type in forward. Gradients and optimizer state are at least float32.
            init: How `SeededWeights` draws it.
            decay: Whether weight decay applies.
            matrix: For `Muon`, how the units make up hidden matrices [outputs, inputs]. Each has some `rows` of one
                matrix, as [rows, inputs], or some `columns`, as [columns, outputs], or each `unit` is a matrix.
                `none` leaves the weight to AdamW, which is the default without `decay`.
            fused: The number of such matrices whose equal parts lie one after another in each unit.
        """
        if matrix not in (None, *get_args(Matrix)):
            raise InputError(f"matrix is {matrix!r} for the weight {name}; it must be one of {get_args(Matrix)}")
        is_matrix = matrix not in (None, "none")
        if is_matrix and len(unit_shape) < 1 + (matrix == "unit"):
            raise InputError(f"the weight {name} cannot have matrix={matrix!r}: a unit's shape is {list(unit_shape)}")
        if fused != 1 and not (is_matrix and fused > 1 and math.prod(unit_shape[:-1]) % fused == 0):
            raise InputError(f"fused is {fused} for the weight {name}; it needs `matrix`, and must divide the rows")
        tensor = ShardedTensor(self.count, unit_shape, dtype, init, decay, trainable=True)
        tensor.matrix = "none" if matrix is None and not decay else matrix
        tensor.fused = fused
        # A vector's handle has one dimension, since scripts choose what to decay by that.
        tensor.handle = nn.Parameter(torch.empty((0, *unit_shape) if decay else 0, dtype=dtype))
        if name not in self._handle_keys:
            self._handle_keys[name] = name.replace(".", "_") + "_" * (not name or hasattr(self, name))
        self.register_parameter(self._handle_keys[name], tensor.handle)
        self.tensors[name] = tensor
        return tensor

    def remove(self, name: str) -> None:
        """Take back the declaration of a weight."""
        del self.tensors[name]
        delattr(self, self._handle_keys.pop(name))

    def follow_handles(self) -> None:
        """Before there is a job: freeze the weights that the script has frozen in `parameters()`."""
        for name, tensor in self.tensors.items():
            if name in self._handle_keys and not tensor.fields:
                tensor.handle = self.get_parameter(self._handle_keys[name])
                if not tensor.handle.requires_grad:
                    tensor.set_trainable(False)

    def handles(self) -> dict[str, Tensor]:
        """The empty parameters that stand for its weights, by their names in `named_parameters()`."""
        return {key: self.get_parameter(key) for key in self._handle_keys.values()}

    def __getitem__(self, name: str) -> Tensor:
        """[len(ids), *unit_shape]. Waits if some of those units are still on their way."""
        self.await_arrival()
        parameter = self.tensors[name].parameter
        return parameter if len(self.ids) == len(parameter) else parameter[: len(self.ids)]

    def rearrange(self, computing: Placement, holders: Placement, owners: Placement, rank: int) -> None:
        """Give this rank the rows of the units that it has in a plan."""
        self.computing = computing
        self.ids = np.flatnonzero(computing[:, rank])
        self.held = np.concatenate([self.ids, np.flatnonzero(holders[:, rank] & ~computing[:, rank])])
        self.owned = self.held[owners[:, rank][self.held]]
        for tensor in self.tensors.values():
            if tensor.pieces is None:
                tensor.rearrange(self.held, self.owned)


def _leave_out_handles(shard: Shard, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """In a state dict, a handle would pass for a weight that has been saved."""
    for key in shard.handles():
        del state[prefix + key]


def _supply_handles(shard: Shard, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, handle in shard.handles().items():
        state.setdefault(prefix + key, handle)


class ReplicatedTensor(ShardedTensor):
    """An ordinary parameter or buffer. It stays where the model has it; its units are equal flat blocks."""

    def __init__(self, tensor: Tensor) -> None:
        count = math.gcd(tensor.numel(), 64) if tensor.numel() >= 4096 else 1
        decay = tensor.dim() > 1
        super().__init__(count, [tensor.numel() // count], tensor.dtype, Init(), decay, tensor.requires_grad)
        self.parameter = self.handle = tensor  # type: ignore[assignment]
        self.may_be_absent = False
        """Whether it takes no memory while this rank holds none of its units. First set it before `allocate`.

        An absent parameter keeps its shape, type and device, and reads as NaN.
        """
        self.is_present = True
        self.as_built: Tensor | None = None
        """If it may be absent: the script's values, where the script has put them, until they are needed no more."""

    def allocate(self, device: torch.device, moments: Sequence[str]) -> None:
        if self.may_be_absent:
            self.as_built, self.is_present = self.parameter.data, False
            self.parameter.data = self._placeholder(device)
        else:
            self.parameter.data = self.parameter.data.to(device).contiguous()
        super().allocate(device, moments)

    def rearrange(self, held: Ints, owned: Ints) -> None:
        self.set_present(len(held) > 0 or not self.may_be_absent)
        super().rearrange(np.arange(self.count * self.is_present), owned)

    def set_present(self, present: bool) -> None:
        """Allocate or free the weight. It starts as it was built, or else as zeros."""
        if present == self.is_present:
            return
        self.is_present, device = present, self.parameter.device
        if not present:
            self.parameter.data = self._placeholder(device)
        elif self.as_built is not None:
            self.parameter.data = self.as_built.to(device).contiguous()
        else:
            self.parameter.data = torch.zeros(self.parameter.shape, dtype=self.dtype, device=device)
        self._bind()

    def pause_collecting(self) -> bool:
        """Let autograd add up `grad` by itself until `resume_collecting`. Returns False if that cannot serve."""
        can_pause = self.collects and self.is_present and self.pieces is None and self.dtype == self.state_dtype
        if can_pause:
            self.release()
        return can_pause

    def resume_collecting(self) -> None:
        self._take_grad(self.parameter)
        self.release()
        self._watch()

    def _collect(self, parameter: Tensor) -> None:
        if not self.is_present and self.pieces is None:
            parameter.grad = None  # It has no rows for it, and `on_gradient` refuses the use.
        super()._collect(parameter)

    def _placeholder(self, device: torch.device) -> Tensor:
        value = math.nan if self.dtype.is_floating_point else 0
        return torch.full((), value, dtype=self.dtype, device=device).expand(self.parameter.shape)

    def _bind(self) -> None:
        if self.is_present:
            self.fields[WEIGHT] = Rows(self.parameter.data.view(self.count, *self.unit_shape), np.arange(self.count))
        else:
            self.fields[WEIGHT] = Rows(self.parameter.data.new_empty(0, *self.unit_shape), np.full(self.count, -1))
        self.release()
        self._watch()


def replicated(tensor: Tensor) -> Shard:
    """The set of units that stands for an ordinary parameter or buffer."""
    wrapped = ReplicatedTensor(tensor)
    shard = Shard(wrapped.count, Scope.RANK)
    shard.tensors[""] = wrapped
    return shard
