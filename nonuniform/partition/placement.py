"""Which ranks have each unit of one set, at a cost that follows the damage and not the size of the job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from nonuniform.partition.layout import Floats, Groups, Ints, Mask


@dataclass(frozen=True, eq=False)
class Placement:
    """A boolean table of [units, world], stored as a template for most groups plus the groups that differ.

    It has NumPy's `&`, `|`, `~`, `sum`, `any` and `[:, ranks]`. `np.asarray` gives the whole table.
    """

    groups: Groups
    tables: Mask
    """[1 + len(differing), units, width]: the template, then the table of each group in `differing`."""
    differing: Ints
    """Ascending group numbers."""

    @classmethod
    def of(cls, groups: Groups, table: Mask) -> "Placement":
        """From the whole `table` [units, world]."""
        return cls.of_tables(groups, table[:, groups.ranks].swapaxes(0, 1), np.arange(len(groups)))

    @classmethod
    def of_tables(cls, groups: Groups, tables: Mask, index: Ints) -> "Placement":
        """Group i has `tables[index[i]]`, which is [units, width]. The template is what most groups have."""
        template = np.einsum("i,ijk->jk", np.bincount(index, minlength=len(tables)), tables) > len(groups) // 2
        differing = np.flatnonzero((tables != template).any(axis=(1, 2))[index])
        return cls(groups, np.concatenate([template[None], tables[index[differing]]]), differing)

    @classmethod
    def of_entries(cls, groups: Groups, count: int, units: Ints, ranks: Ints) -> "Placement":
        """Of `count` units, rank `ranks[i]` has unit `units[i]`."""
        differing, index = np.unique(groups.group_of[ranks], return_inverse=True)
        tables = np.zeros((1 + len(differing), count, groups.width), bool)
        tables[1 + index, units, groups.slot_of[ranks]] = True
        return cls(groups, tables, differing)

    @classmethod
    def alike(cls, groups: Groups, template: Mask) -> "Placement":
        """Every group has `template` [units, width]."""
        return cls(groups, template[None], np.empty(0, np.int64))

    def __len__(self) -> int:
        return self.tables.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.groups.ranks.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Mask:
        return np.asarray(self[:, np.arange(self.shape[1])], dtype)

    def __getitem__(self, key: Any) -> Mask:
        units, ranks = key if isinstance(key, tuple) else (key, slice(None))
        group, slot = self.groups.group_of[ranks], self.groups.slot_of[ranks]
        if isinstance(units, slice) or isinstance(ranks, slice):
            return self.tables[self._index(group), :, slot].T[units]
        return self.tables[self._index(group), units, slot]

    def __and__(self, other: "Placement | Mask") -> "Placement":
        return self._with(np.logical_and, self._like(other))

    def __or__(self, other: "Placement | Mask") -> "Placement":
        return self._with(np.logical_or, self._like(other))

    def __invert__(self) -> "Placement":
        return Placement(self.groups, ~self.tables, self.differing)

    def sum(self, axis: int | None = None) -> Any:
        """The units of each rank (axis 0), the ranks of each unit (axis 1), or the number of entries."""
        if axis == 0:
            return self._by_rank(self.tables.sum(axis=1))
        by_unit = self.slot_counts().sum(axis=1)
        return by_unit if axis == 1 else by_unit.sum()

    def any(self, axis: int | None = None) -> Any:
        if axis == 0:
            return self._by_rank(self.tables.any(axis=1))
        in_use = self.tables[0 if self._usual_count else 1 :]
        return in_use.any(axis=(0, 2) if axis == 1 else None)

    @cached_property
    def key(self) -> bytes:
        """Equal for equal placements of one set."""
        trimmed = self.trimmed()
        return len(trimmed.differing).to_bytes(4) + trimmed.differing.tobytes() + np.packbits(trimmed.tables).tobytes()

    def trimmed(self) -> "Placement":
        """The same placement in its one canonical form, which lists only the groups that do differ."""
        return self if self._trimmed is None else self._trimmed

    def of_groups(self, groups: Ints) -> Mask:
        """[len(groups), units, width]"""
        return self.tables[self._index(groups)]

    def slot_counts(self) -> Ints:
        """[units, width]: the number of groups that have each unit in each slot."""
        return self.tables[0] * self._usual_count + self.tables[1:].sum(axis=0)

    def domain_counts(self, limit: int) -> Ints:
        """[units]: the number of failure domains that have each unit, or `limit` if that is fewer."""
        # So many groups with the template reach `limit` domains, if all of them together do.
        enough = min((limit - 1) * self.groups.most_in_a_domain + 1, self._usual_count)
        groups = np.concatenate([self.differing, self._usual(np.arange(enough))])
        domains = self.groups.domains[groups].ravel()
        order = domains.argsort()
        starts = np.flatnonzero(np.diff(domains[order], prepend=-1))
        columns = _side_by_side(self.of_groups(groups))[:, order]
        return np.minimum(np.logical_or.reduceat(columns, starts, axis=1).sum(axis=1), limit)

    def entries(self) -> tuple[Ints, Ints]:
        """The unit and the rank of each entry. A rank's units are adjacent and ascending."""
        listed = self.trimmed()
        groups = np.arange(len(self.groups)) if listed.tables[0].any() else listed.differing
        index, slots, units = np.nonzero(listed.of_groups(groups).swapaxes(1, 2))
        return units, self.groups.ranks[groups[index], slots]

    def pick(self, units: Ints, turns: Ints) -> Ints:
        """For each of `units`, one of the ranks that have it: the `turns`th, counting round."""
        trimmed, ranks = self.trimmed(), self.groups.ranks
        template, listed = trimmed.tables[0], _side_by_side(trimmed.tables[1:])
        in_listed, in_template = listed.sum(axis=1)[units], template.sum(axis=1)[units]
        nth = turns % (in_listed + in_template * trimmed._usual_count)
        picked = np.empty(len(units), np.int64)
        usual = nth >= in_listed
        picked[~usual] = ranks[trimmed.differing].ravel()[nth_column(listed, units[~usual], nth[~usual])]
        group, nth = np.divmod((nth - in_listed)[usual], in_template[usual])
        picked[usual] = ranks[trimmed._usual(group), nth_column(template, units[usual], nth)]
        return picked

    def first(self, limits: Floats) -> "Placement":
        """Only the first `limits[r]` units of each rank r."""
        by_group = np.minimum(limits, self.sum(axis=0))[self.groups.ranks]
        usual = np.median(by_group, axis=0)
        differing = np.union1d(self.differing, np.flatnonzero((by_group != usual).any(axis=1)))
        tables = self._widened(differing)
        kept = tables.cumsum(axis=1) <= np.vstack([usual, by_group[differing]])[:, None]
        return Placement(self.groups, tables & kept, differing)

    @property
    def _usual_count(self) -> int:
        return len(self.groups) - len(self.differing)

    @cached_property
    def _trimmed(self) -> "Placement | None":
        """None if it is canonical already."""
        if not len(self.differing):
            return None
        if 2 * len(self.differing) >= len(self.groups):
            result = Placement.of_tables(self.groups, self.tables, self._index(np.arange(len(self.groups))))
        else:
            differs = (self.tables[1:] != self.tables[0]).any(axis=(1, 2))
            if differs.all():
                return None
            result = Placement(self.groups, self.tables[np.append(True, differs)], self.differing[differs])
        vars(result)["_trimmed"] = None
        return result

    def _index(self, groups: Any) -> Any:
        """The position in `tables` of each of `groups`."""
        after = self.differing.searchsorted(groups, "right")
        return after * (after - self.differing.searchsorted(groups))

    def _usual(self, nth: Ints) -> Ints:
        """The number of the `nth` group that has the template."""
        return nth + (self.differing - np.arange(len(self.differing))).searchsorted(nth, "right")

    def _widened(self, differing: Ints) -> Mask:
        """`tables`, as it would be if all of `differing` were listed."""
        if len(differing) == len(self.differing):
            return self.tables
        index = np.zeros(1 + len(differing), np.int64)
        index[1 + differing.searchsorted(self.differing)] = np.arange(1, len(self.tables))
        return self.tables[index]

    def _by_rank(self, values: Any) -> Any:
        """[1 + len(differing), width] -> [world]"""
        by_rank = values[0][self.groups.slot_of]
        by_rank[self.groups.ranks[self.differing]] = values[1:]
        return by_rank

    def _with(self, operation: np.ufunc, other: "Placement") -> "Placement":
        """`&` or `|`. A result that equals an operand is that operand, which may know its canonical form already."""
        if other is self:
            return self
        differing = _union(self.differing, other.differing)
        mine, theirs = self._widened(differing), other._widened(differing)
        tables = operation(mine, theirs)
        for operand, widened in ((self, mine), (other, theirs)):
            if tables.tobytes() == widened.tobytes():
                return operand
        return Placement(self.groups, tables, differing)

    def _like(self, other: "Placement | Mask") -> "Placement":
        """An array broadcasts as in NumPy: [world] selects ranks, and [units, 1] selects units."""
        if isinstance(other, Placement):
            return other
        if other.shape[1:] == (1,):
            return Placement.alike(self.groups, other.repeat(self.groups.width, axis=1))
        return Placement.of(self.groups, np.atleast_2d(other))


def combine(function: Callable[..., Mask], *placements: Placement) -> Placement:
    """Apply `function` to the tables [groups, units, width] of `placements`. It must treat each group by itself."""
    differing = reduce(_union, (placement.differing for placement in placements))
    tables = function(*(placement._widened(differing) for placement in placements))
    return Placement(placements[0].groups, tables, differing)


def ranks_in(placements: Iterable[Placement], world: int) -> Mask:
    """[world]: the ranks that have a unit in any of `placements`."""
    return reduce(np.logical_or, (placement.any(axis=0) for placement in placements), np.zeros(world, bool))


def nth_column(table: Mask, rows: Ints, nth: Ints) -> Ints:
    """The column of the `nth[i]` true entry in row `rows[i]` of `table`."""
    counts = table.sum(axis=1)
    return np.nonzero(table)[1][(counts.cumsum() - counts)[rows] + nth]


def _union(one: Ints, other: Ints) -> Ints:
    # For the usual few groups, NumPy's own union would cost more than the operation that needs it.
    if not len(other) or one.tobytes() == other.tobytes():
        return one
    return np.array(sorted({*one.tolist(), *other.tolist()})) if len(one) else other


def _side_by_side(tables: Mask) -> Mask:
    """[groups, units, width] -> [units, groups * width]"""
    groups, units, width = tables.shape
    return tables.swapaxes(0, 1).reshape(units, groups * width)
