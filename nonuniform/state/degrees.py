"""Giving a model's parts the narrower groups of `parallel.degrees`."""

from torch import nn

from nonuniform.partition.layout import Layout
from nonuniform.state.sharded import Shard


def apply_degrees(model: nn.Module, layout: Layout) -> None:
    """Set the scope of each `Shard` that is a part with a degree of its own, or that follows one."""
    for shard in (module for module in model.modules() if isinstance(module, Shard)):
        leader = shard
        while leader.followed:
            leader = leader.followed[0]
        if leader.part is not None:
            shard.scope = layout.scope_of(leader.part)
