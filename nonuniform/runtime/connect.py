"""How a `Job` finds its coordinator: the launcher's, or one of its own in a plain process."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.embedded import EmbeddedClient
from nonuniform.errors import InputError
from nonuniform.runtime.lending import Lending
from nonuniform.runtime.step_planner import Batching
from nonuniform.state.sharded import Shard


def connect(
    settings: Settings | Mapping[str, Any] | None, model: nn.Module, batching: Batching
) -> tuple[Client, Settings]:
    """This process's connection to the coordinator, and the checked settings."""
    world = Client.current().world if Client.exists() else 1
    if not isinstance(settings, Settings):
        settings = parse(Settings, {"parallel": {"dp": world}, **(settings or {})})
    if batching.elastic and settings.parallel.max_dp is not None:
        raise InputError("an elastic batch cannot be combined with parallel.max_dp; unset one of them")
    if not Client.exists():
        _check_plain_process(settings, model)
        return EmbeddedClient(), settings
    if settings.parallel.world != world:
        raise InputError(f"{settings.parallel.world_keys} is {settings.parallel.world}, but {world} ranks were started")
    return Client.current(), settings


def common_sizes(batching: Batching, lending: Lending | None) -> dict[str, Any]:
    """What all ranks must agree on, or they would take other samples than their peers think, or send other rows."""
    return {
        "Batching's global_batch": int(batching.global_batch),
        "Batching's elastic": bool(batching.elastic),
        "Lending's seq_len": None if lending is None else lending.seq_len,
        # Without loans, replicas that share no group may cut their shares into passes differently.
        "Batching's micro_batch": None if lending is None else int(batching.micro_batch),
    }


def _check_plain_process(settings: Settings, model: nn.Module) -> None:
    """Refuse what only the launcher can do, and a model whose shards a new job would draw anew."""
    shards = (module for module in model.modules() if isinstance(module, Shard))
    if any(tensor.fields for shard in shards for tensor in shard.tensors.values()):
        raise InputError("this model's shards belong to an earlier job; build it again, and resume from `output`")
    launching = {
        f"{settings.parallel.world_keys} above 1": settings.parallel.world > 1,
        "parallel.max_dp": settings.parallel.max_dp,
        "faults": settings.faults,
        "random_faults": settings.random_faults,
        "resilience.store": settings.resilience.store,
        "resilience.etcd": settings.resilience.etcd,
        "resilience.max_restarts": settings.resilience.max_restarts,
    }
    for key, value in launching.items():
        if value:
            raise InputError(f"{key} can be used only under `nonuniform run --nproc {settings.parallel.world} SCRIPT`")
