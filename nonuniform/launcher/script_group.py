"""`torch.distributed` for a user's script, over whichever ranks are alive.

The first ranks start up with the real process group that the script asks for. Once it has a job, that group
gives way to a `ScriptGroup`. A newcomer has one from the start, and acts alone until its first step.
"""

import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nonuniform.comm.mesh import Mesh
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import AskOwnGroup, OwnGroup, Warn
from nonuniform.errors import InputError, JobError
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.torch_private import ALL_GATHER_SINGLE, TENSOR_TO_OBJECT, finished_work

_BACKEND = "nonuniform"
_real_init = dist.init_process_group
_SHORT_SUM = (
    "the script's own {what} now covers {live} ranks, and get_world_size() is still {world}; "
    "for a mean use ReduceOp.AVG"
)
_GAPS = (
    "the script's own {what} has results from {live} of {world} ranks, and zeros or None for the others; "
    "keep only the entries of engine.live_ranks, or a metric made of them will be wrong"
)
_UNPROTECTED = (
    "this script calls stock deepspeed.initialize, so it is NOT protected: any failure ends it, and so does "
    "--startup-seconds. Use moe.integrations.deepspeed.initialize, or moe.integrations.huggingface.Trainer"
)
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda parts: parts.sum(0),
    "AVG": lambda parts: parts.mean(0),
    "PRODUCT": lambda parts: parts.prod(0),
    "MIN": lambda parts: parts.amin(0),
    "MAX": lambda parts: parts.amax(0),
}


class ScriptGroup(dist.ProcessGroup):
    """Ranks keep their numbers and the world its size. Every collective has finished when it returns."""

    driver: LoopDriver | None = None
    _warned: ClassVar[set[str]] = set()

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]

    @classmethod
    def alone(cls) -> bool:
        return cls.driver is None or cls.driver.arriving or cls.driver.ended

    def getBackendName(self) -> str:
        return _BACKEND

    def barrier(self, *_: Any, **__: Any) -> Any:
        self._parts("barrier", torch.zeros(1))
        return finished_work([])

    def allreduce(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        return self._reduce("all_reduce", tensors, options, keep=True)

    def reduce(self, tensors: Any, options: Any) -> Any:  # type: ignore[override]
        return self._reduce("reduce", tensors, options, keep=options.rootRank == self.rank())

    def broadcast(self, tensors: Any, options: Any) -> Any:  # type: ignore[override]
        (tensor,), root = tensors, options.rootRank
        parts = self._parts("broadcast", tensor, source=root)
        if root in parts:
            tensor.detach().copy_(parts[root])
        elif not self.alone():
            raise JobError(f"the script broadcasts from rank {root}, which is gone; use engine.live_ranks[0]")
        return finished_work(tensors)

    def allgather(self, outputs: Any, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        return _fill(outputs[0], self._parts("all_gather", tensors[0], warning=_GAPS))

    def all_gather_single(self, output: Tensor, tensor: Tensor, options: Any = None) -> Any:
        return _fill(list(output.view(self.size(), *tensor.shape)), self._parts("all_gather", tensor, warning=_GAPS))

    def gather(self, outputs: Any, tensors: Any, options: Any) -> Any:  # type: ignore[override]
        return _fill(outputs[0] if outputs else [], self._parts("gather", tensors[0], warning=_GAPS))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "scatter, all-to-all and point-to-point calls cannot follow the membership; "
            "after initialize a script may use barrier, broadcast, reduce, all_reduce, gather and all_gather"
        )

    scatter = reduce_scatter = reduce_scatter_single = alltoall = alltoall_base = all_to_all_single = _refuse
    send = recv = recv_anysource = _refuse

    def _reduce(self, what: str, tensors: Any, options: Any, keep: bool) -> Any:
        name = "SUM" if options is None else options.reduceOp.op.name
        if name not in _REDUCTIONS:
            raise InputError(f"ReduceOp.{name} is not supported after initialize; use one of {', '.join(_REDUCTIONS)}")
        parts = self._parts(what, tensors[0], warning=_SHORT_SUM if name == "SUM" else None)
        if keep:
            tensors[0].detach().copy_(_REDUCTIONS[name](torch.stack(list(parts.values()))))
        return finished_work(tensors)

    def _parts(
        self, what: str, tensor: Tensor, source: int | None = None, warning: str | None = None
    ) -> dict[int, Tensor]:
        """The `tensor` of each live rank, or only that of `source`. `warning` is given once, if a rank is missing."""
        if self.size() != int(os.environ["WORLD_SIZE"]) and self.size() > 1:
            raise InputError("a process group of some of the ranks cannot follow the membership; use the whole world")
        if (driver := self.driver) is None or self.alone() or self.size() == 1:
            return {self.rank(): tensor.detach()}

        def exchange(mesh: Mesh) -> dict[int, Tensor]:
            world = mesh.world
            mine = tensor.detach().to(mesh.device).flatten().contiguous().view(torch.uint8)
            if source is None:
                rows = dict(zip(world.ranks.tolist(), world.to_host(world.stack(mine)), strict=True))
            else:
                rows = {source: world.to_host(world.copy_from(source, mine))} if source in world.ranks else {}
            return {rank: torch.tensor(row).view(tensor.dtype).view(tensor.shape) for rank, row in rows.items()}

        parts = driver.together(f"{what} of {tensor.nbytes} bytes", exchange)
        if warning is not None and len(parts) < self.size() and warning not in self._warned:
            self._warned.add(warning)
            driver.warn_once(warning.format(what=what, live=len(parts), world=self.size()), leader_only=True)
        return parts


setattr(ScriptGroup, ALL_GATHER_SINGLE, ScriptGroup.all_gather_single)


def _fill(outputs: list[Tensor], parts: dict[int, Tensor]) -> Any:
    for rank, output in enumerate(outputs):
        output.detach().copy_(parts[rank].view_as(output)) if rank in parts else output.detach().zero_()
    return finished_work(outputs)


def install() -> None:
    """Make a `ScriptGroup` the default process group, in place of any other."""
    if dist.is_initialized():
        if isinstance(dist.group.WORLD, ScriptGroup):
            return
        dist.destroy_process_group()
    dist.Backend.register_backend(_BACKEND, lambda _, rank, size, __: ScriptGroup(rank, size), devices=["cpu", "cuda"])
    client = Client.current()
    _real_init(_BACKEND, store=dist.HashStore(), rank=client.rank, world_size=client.world)


def follow(driver: LoopDriver) -> None:
    """From now on, the script's collectives go to the live ranks of `driver`'s job."""
    install()
    ScriptGroup.driver = driver


def intercept() -> None:
    """Wrap the functions of `torch.distributed` that would wait for a rank that is gone, or misread its absence."""
    for name, wrapper in {
        "init_process_group": _init_process_group,
        "new_group": _new_group,
        "broadcast_object_list": _broadcast_object_list,
        TENSOR_TO_OBJECT: _tensor_to_object,
    }.items():
        real = getattr(c10d, name)
        for home in (module for module in (dist, c10d) if hasattr(module, name)):
            setattr(home, name, functools.wraps(real)(functools.partial(wrapper, real)))


def _in_charge() -> bool:
    return isinstance(dist.group.WORLD, ScriptGroup)


def _init_process_group(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if ScriptGroup.driver is not None or Client.current().ask(AskOwnGroup(), OwnGroup).late:
        return install()
    given = inspect.signature(real).bind(*args, **kwargs).arguments
    if given.get("store") is None and given.get("init_method") in (None, "env://"):
        # Under torchrun, the process that became our agent may have left its addresses in the same store.
        store, rank, world = next(dist.rendezvous("env://", given.get("rank", -1), given.get("world_size", -1)))
        given |= {"store": dist.PrefixStore(_BACKEND, store), "rank": rank, "world_size": world, "init_method": None}
    real(**given)


def _new_group(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(real).bind(*args, **kwargs).arguments
    callers = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    if ("deepspeed", "initialize") in callers:  # Every stock engine makes a group.
        _warn_once(_UNPROTECTED)
    return real(ranks=given.get("ranks")) if _in_charge() else real(**given)


@functools.cache
def _warn_once(message: str) -> None:
    if (client := Client.current()).rank == 0:
        client.send(Warn(message))


def _broadcast_object_list(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not (_in_charge() and ScriptGroup.alone()):
        real(*args, **kwargs)


def _tensor_to_object(real: Callable[..., Any], tensor: Tensor, size: Tensor, *args: Any) -> Any:
    # A rank that is gone left zeros, perhaps after it had told its size.
    return real(tensor, size, *args) if tensor[:size].any() else None
