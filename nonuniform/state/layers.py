"""Which modules of a model are the layers that FSDP fetches one at a time."""

from collections.abc import Iterator, Sequence

from torch import nn

from nonuniform.partition.pieces import UNLAYERED
from nonuniform.state.sharded import ReplicatedTensor, Shard

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def layer_methods(module: nn.Module) -> list[str]:
    """The names of the methods through which a module is run."""
    has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
    return [*["forward"] * has_forward, *getattr(module, "fsdp_methods", ())]


def find_layers(model: nn.Module) -> list[nn.Module]:
    """In the model's order: the members of its lists of modules, and the other largest modules that have no list."""
    return list(dict.fromkeys(_layers_in(model)))


def number_layers(model: nn.Module, shards: Sequence[Shard]) -> None:
    """Set the `layer` of each of the model's `shards`. A shared one belongs to the first layer that has it."""
    numbers: dict[int, int] = {}
    for number, layer in enumerate(find_layers(model)):
        for member in (*layer.modules(), *layer.parameters()):
            numbers.setdefault(id(member), number)
    for shard in shards:
        ordinary = shard.tensors.get("")
        if not isinstance(ordinary, ReplicatedTensor):
            shard.layer = numbers.get(id(shard), UNLAYERED) if shard.tensors and not shard.is_resident else None
        elif ordinary.parameter.dim() > 1 and not ordinary.is_buffer:
            shard.layer = numbers.get(id(ordinary.parameter), UNLAYERED)


def _layers_in(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        if next(module.parameters(), None) is None:
            continue
        has_list = any(isinstance(inner, _LISTS) for inner in module.modules())
        is_listed = isinstance(parent, _LISTS) and not (
            isinstance(module, _LISTS) and isinstance(parent, nn.Sequential)
        )
        is_layer = getattr(module, "fsdp_layer", None)
        if is_layer is None:
            has_marked = any(getattr(inner, "fsdp_layer", False) for inner in module.modules())
            is_layer = (is_listed or not has_list) and not has_marked
        if is_layer and layer_methods(module):
            yield module
        else:
            yield from _layers_in(module)
