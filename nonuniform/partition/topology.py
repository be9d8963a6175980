"""The released view of a layout, for policies and `annotate` functions that were written against it."""

import numpy as np

from nonuniform.partition.layout import Ints, Layout, Mask, Scope


class Topology:
    """It takes the ranks to be numbered replica by replica, as `Layout.build` does."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.dp, self.tp, self.ep, self.world = layout.dp, layout.tp, layout.ep, layout.world
        self.domains = tuple(layout.domain.tolist())

    def width(self, scope: Scope) -> int:
        return self._layout.scopes[scope].width

    def spans(self, scope: Scope) -> list[slice]:
        width = self.width(scope)
        return [slice(start, start + width) for start in range(0, self.world, width)]

    def neighbours(self, scope: Scope, rank: int) -> range:
        first = rank - rank % self.width(scope)
        return range(first, first + self.width(scope))

    def counterparts(self, scope: Scope, rank: int) -> range:
        return range(rank % self.width(scope), self.world, self.width(scope))

    def domain_counts(self, placement: Mask) -> Ints:
        domain = self._layout.domain
        return (np.asarray(placement) @ (domain[:, None] == np.unique(domain))).sum(axis=1)
