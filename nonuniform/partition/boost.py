"""Power boost as arithmetic: what the survivors of each failure domain may have."""

import numpy as np

from nonuniform.partition.layout import Floats, Ints


def allot_power(wanted: Floats, live: Ints, domains: Ints, size: int, limit: float, budget: float) -> Floats:
    """The power per GPU for each run of `size` GPUs, of which `live` are left, in failure domain `domains`.

    Only damaged domains are boosted. If their `budget` per installed GPU is short, all wishes shrink alike.
    """
    extra = (np.clip(wanted, 1, limit) - 1) * (live > 0)
    installed, drawing = np.bincount(domains) * size, np.bincount(domains, live)
    headroom = (installed * budget - drawing) * (drawing < installed)
    wished = np.bincount(domains, extra * live)
    return 1 + extra * np.minimum(headroom / np.maximum(wished, 1e-12), 1)[domains]
