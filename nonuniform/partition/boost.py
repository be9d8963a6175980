"""Power boost as arithmetic: what survivors need to keep pace, what they may have, and what they sustain."""

from collections.abc import Mapping, Sequence

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Layout, Mask, Scope
from nonuniform.partition.placement import Placement
from nonuniform.partition.units import UnitSet


def needed_speed(layout: Layout, sets: Sequence[UnitSet], computing: Mapping[str, Placement], working: Mask) -> Floats:
    """[dp]: how much faster each replica's `working` ranks must be to keep a healthy replica's pace.

    Every layer waits for its widest shard, so 128 heads on 31 ranks need 5/4, not 32/31.
    """
    tp, ep = layout.tp, layout.ep
    widest, even = np.zeros(layout.dp), 0
    for units in (units for units in sets if units.scope not in (Scope.RANK, Scope.GROUP)):
        width = layout.scopes[units.scope].width
        cost = units.weight_bytes * width / tp  # A narrower group has fewer of the tokens.
        widest += layout.by_replica(computing[units.name].sum(axis=0)).max(axis=1) * cost
        even += -(-units.count // width) * cost
    in_group = working[layout.scopes[Scope.GROUP].ranks].sum(axis=1).repeat(ep // tp)
    return np.maximum(widest / max(even, 1), ep / np.maximum(in_group, 1))


def allot_power(wanted: Floats, live: Ints, domains: Ints, size: int, limit: float, budget: float) -> Floats:
    """The power per GPU for each run of `size` GPUs, of which `live` are left, in failure domain `domains`.

    Only damaged domains are boosted. If their `budget` per installed GPU is short, all wishes shrink alike.
    """
    extra = (np.clip(wanted, 1, limit) - 1) * (live > 0)
    installed, drawing = np.bincount(domains) * size, np.bincount(domains, live)
    headroom = (installed * budget - drawing) * (drawing < installed)
    wished = np.bincount(domains, extra * live)
    return 1 + extra * np.minimum(headroom / np.maximum(wished, 1e-12), 1)[domains]


def sustained_speed(gain: Floats, needed: Floats, live: Floats | Ints, tp: int) -> Floats:
    """A boosted replica's speed in ranks: never under what its `live` ranks have anyway, nor over `tp`."""
    return np.clip(tp * gain / needed, live, tp) * (live > 0)
