"""What one expert group must hold for the job to have its redundancy, and in how many places.

A place is room for one expert on one rank.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Constraints:
    """Each expert in `copies` failure domains, on the live ranks of one group, within `places` per rank."""

    speeds: Floats
    """[ranks], all above 0."""
    domains: Ints
    """[ranks], numbered from 0 in rank order."""
    useful: Mask
    """[experts, domains]: false where a copy adds nothing, because another group has one there."""
    copies: int
    places: int

    @cached_property
    def key(self) -> tuple[bytes | int, ...]:
        """Equal for equal duties."""
        return self.speeds.tobytes(), self.domains.tobytes(), self.useful.tobytes(), self.copies, self.places

    @cached_property
    def _members(self) -> Floats:
        return np.eye(self.useful.shape[1])[self.domains]

    def presence(self, holds: Mask) -> Floats:
        """[experts, domains]: the useful copies in `holds` [experts, ranks]."""
        return (holds @ self._members) * self.useful

    def missing(self, holds: Mask) -> Ints:
        """[experts]: how many more domains each needs. Negative if it has domains to spare."""
        return self.copies - (self.presence(holds) > 0).sum(axis=1)

    def openings(self, holds: Mask) -> Mask:
        """[experts, ranks]: where a new copy would add a domain."""
        return (self.useful & (self.presence(holds) == 0))[:, self.domains]

    def spares(self, holds: Mask) -> Mask:
        """[experts, ranks]: the copies that the constraints do not need, taken one at a time."""
        presence = self.presence(holds)
        surplus = (presence > 0).sum(axis=1, keepdims=True) > self.copies
        return holds & (surplus | (presence != 1))[:, self.domains]

    def without_spares(self, holds: Mask, dispensable: Mask) -> Mask:
        """`holds` less every unneeded copy. The fullest ranks, then `dispensable` copies, give way first."""
        holds = holds.copy()
        while (spares := self.spares(holds)).any():
            fullness = 2 * holds.sum(axis=0) / self.speeds + dispensable
            holds.flat[np.where(spares, fullness, -1).argmax()] = False
        return holds


def nominal_places(experts: int, copies: int, width: int, live: int, spare: int) -> int:
    """Slots per rank in a group of `width` ranks, of which `live` are left.

    A failure may use up the spare places, but not the half of one that lets each rank share an expert with another.
    """
    needed = experts * copies
    return max(math.ceil(needed / width) + spare, math.ceil(needed / live + min(spare, 1) / 2))


def least_places(experts: int, copies: int, sizes: Ints, useful: Ints | int) -> int:
    """The fewest places per rank for `copies` of each expert in domains of `sizes`, with `useful` in each."""
    places = np.arange(1, experts + 1)
    room = np.minimum(places[:, None] * sizes, useful).sum(axis=1)
    return int(places[(room >= experts * copies).argmax()])


def share_copies(domains: list[Ints], experts: int, copies: int, width: int, spare: int) -> list[int]:
    """How many failure domains each group must add to those of the groups before it.

    `domains[g]` has the domain of each live rank of group g. A group answers only for domains that no
    earlier one reaches, and takes a second turn only if the others cannot take theirs within their places.
    """
    own, seen = [], np.empty(0, np.int64)
    for ranks in domains:
        own.append(np.unique(ranks[~np.isin(ranks, seen)], return_counts=True)[1])
        seen = np.concatenate((seen, ranks))
    shares = [0] * len(domains)

    def strain(group: int) -> tuple[int, int]:
        more = shares[group] + 1
        nominal = nominal_places(experts, more, width, len(domains[group]), spare)
        return max(least_places(experts, more, own[group], experts) - nominal, 0), more

    for _ in range(min(copies, sum(map(len, own)))):
        shares[min((g for g, sizes in enumerate(own) if shares[g] < len(sizes)), key=strain)] += 1
    return shares
