"""Giving a model's parts the narrower groups of `parallel.degrees`."""

from torch import nn

from nonuniform.errors import InputError
from nonuniform.partition.layout import Layout, Scope
from nonuniform.state.sharded import Shard


def apply_degrees(model: nn.Module, layout: Layout) -> None:
    """Set the scope of each `Shard` that is a part with a degree of its own, or that follows one."""
    shards = [module for module in model.modules() if isinstance(module, Shard)]
    _check_has_parts(shards, layout)
    for shard in shards:
        leader = shard
        while leader.followed:
            leader = leader.followed[0]
        if leader.part is not None:
            shard.scope = layout.scope_of(leader.part)
    for name, layer in model.named_modules():
        for shard in layer.children():
            if isinstance(shard, Shard) and shard.part is not None and shard.scope is not Scope.REPLICA:
                _check_first_forward(layer, name, shard)


def _check_has_parts(shards: list[Shard], layout: Layout) -> None:
    parts = {shard.part for shard in shards}
    if any(shard.scope is Scope.GROUP for shard in shards):
        parts.add(Scope.MLP)  # One `parallel` section may serve MoEs with dense layers and without.
    for part, degree in layout.degrees:
        if part not in parts:
            raise InputError(
                f"parallel.degrees.{part.value} is {degree}, but the model has no such part; use the layer from "
                f"nonuniform.layers or a Shard with Scope.{part.name}, or unset the key"
            )


def _check_first_forward(layer: nn.Module, name: str, shard: Shard) -> None:
    """A layer that sums over the whole TP group would add up several copies of its result, with no other sign."""

    def check(*_: object) -> None:
        if not shard.has_view:
            raise InputError(
                f"parallel.degrees narrows {name or 'the model'}, but its forward works in the whole TP group; "
                "begin it with `tokens = tokens.within(shard)`, or unset the key"
            )
        hook.remove()

    hook = layer.register_forward_hook(check)
