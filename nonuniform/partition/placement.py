"""Which ranks have each unit of one set, at a cost that follows the damage and not the size of the job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from nonuniform.partition.layout import Floats, Groups, Ints, Mask


@dataclass(frozen=True, eq=False)
class Placement:
    """A boolean table of [units, world], stored as a template for each stage plus the groups that differ from theirs.

    It has NumPy's `&`, `|`, `~`, `sum`, `any` and `[:, ranks]`. `np.asarray` gives the whole table.
    """

    groups: Groups
    tables: Mask
    """[stages + len(differing), units, width]: the templates, then the table of each group in `differing`."""
    differing: Ints
    """Ascending group numbers."""

    @classmethod
    def of(cls, groups: Groups, table: Mask) -> "Placement":
        """From the whole `table` [units, world]."""
        return cls.of_tables(groups, table[:, groups.ranks].swapaxes(0, 1), np.arange(len(groups)))

    @classmethod
    def of_tables(cls, groups: Groups, tables: Mask, index: Ints) -> "Placement":
        """Group i has `tables[index[i]]`, which is [units, width]. A template is what most of a stage's groups have."""
        by_stage = index.reshape(groups.stages, -1)
        templates, differs = tables[by_stage[:, 0]], by_stage != by_stage[:, :1]
        for stage in differs.any(axis=1).nonzero()[0].tolist():
            counts = np.bincount(by_stage[stage], minlength=len(tables))
            templates[stage] = np.einsum("i,ijk->jk", counts, tables) > groups.per_stage // 2
            differs[stage] = (tables != templates[stage]).any(axis=(1, 2))[by_stage[stage]]
        differing = differs.ravel().nonzero()[0]
        return cls(groups, np.concatenate([templates, tables[index[differing]]]), differing)

    @classmethod
    def of_entries(cls, groups: Groups, count: int, units: Ints, ranks: Ints) -> "Placement":
        """Of `count` units, rank `ranks[i]` has unit `units[i]`."""
        differing, index = np.unique(groups.group_of[ranks], return_inverse=True)
        tables = np.zeros((groups.stages + len(differing), count, groups.width), bool)
        tables[groups.stages + index, units, groups.slot_of[ranks]] = True
        return cls(groups, tables, differing)

    @classmethod
    def alike(cls, groups: Groups, template: Mask) -> "Placement":
        """Every group has `template` [units, width]."""
        return cls(groups, template[None].repeat(groups.stages, axis=0), np.empty(0, np.int64))

    @classmethod
    def of_dp_groups(cls, groups: Groups, numbers: Ints) -> "Placement":
        """Unit i is on all ranks of DP group `numbers[i]`, or on none if that is -1."""
        dp_groups = np.arange(groups.stages * groups.width).reshape(groups.stages, 1, groups.width)
        return cls(groups, dp_groups == numbers[:, None], np.empty(0, np.int64))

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
        uses = np.concatenate([self._usual_counts, np.ones(len(self.differing), np.int64)])
        by_unit = uses @ self.tables.sum(axis=2)
        return by_unit if axis == 1 else by_unit.sum()

    def any(self, axis: int | None = None) -> Any:
        if axis == 0:
            return self._by_rank(self.tables.any(axis=1))
        in_use = self.tables
        if not self._usual_counts.all():
            in_use = np.delete(in_use, np.flatnonzero(self._usual_counts == 0), axis=0)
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

    def regrouped(self, groups: Groups, sources: Ints) -> "Placement":
        """Group i of `groups` has the table of this placement's group `sources[i]`, or nothing if that is -1."""
        tables = np.concatenate([self.tables, np.zeros_like(self.tables[:1])])
        return Placement.of_tables(groups, tables, np.where(sources < 0, len(self.tables), self._index(sources)))

    def slot_counts(self) -> Ints:
        """[units, stages * width]: the number of ranks that have each unit in each DP group."""
        stages = self.groups.stages
        counts = self.tables[:stages] * self._usual_counts[:, None, None]
        for stage, table in zip((self.differing // self.groups.per_stage).tolist(), self.tables[stages:], strict=True):
            counts[stage] += table
        return _side_by_side(counts)

    def domain_counts(self, limit: int) -> Ints:
        """[units]: the number of failure domains that have each unit, or `limit` if that is fewer."""
        # So many groups with the template reach `limit` domains, if all of them together do.
        enough, counts = (limit - 1) * self.groups.most_in_a_domain + 1, self._usual_counts
        filled = self.tables[: self.groups.stages].any(axis=(1, 2))
        stages, nth = np.nonzero(np.arange(enough) < (counts * filled)[:, None])
        groups = np.concatenate([self.differing, self._usual((counts.cumsum() - counts)[stages] + nth)])
        if not len(groups):
            return np.zeros(len(self), np.int64)
        domains = self.groups.domains[groups].ravel()
        order = domains.argsort()
        starts = np.flatnonzero(np.diff(domains[order], prepend=-1))
        columns = _side_by_side(self.of_groups(groups))[:, order]
        return np.minimum(np.logical_or.reduceat(columns, starts, axis=1).sum(axis=1), limit)

    def entries(self) -> tuple[Ints, Ints]:
        """The unit and the rank of each entry. A rank's units are adjacent and ascending."""
        listed = self.trimmed()
        has_any = listed.tables[: self.groups.stages].any(axis=(1, 2)).repeat(self.groups.per_stage)
        has_any[listed.differing] = True
        groups = has_any.nonzero()[0]
        index, slots, units = np.nonzero(listed.of_groups(groups).swapaxes(1, 2))
        return units, self.groups.ranks[groups[index], slots]

    def pick(self, units: Ints, turns: Ints) -> Ints:
        """For each of `units`, one of the ranks that have it: the `turns`th, counting round."""
        trimmed, ranks, stages = self.trimmed(), self.groups.ranks, self.groups.stages
        templates, listed = trimmed.tables[:stages], _side_by_side(trimmed.tables[stages:])
        in_template, counts = templates.sum(axis=2)[:, units], trimmed._usual_counts
        # The listed groups' ranks are counted first, and then those of each stage's other groups.
        ends = np.concatenate([listed.sum(axis=1)[None, units], in_template * counts[:, None]]).cumsum(axis=0)
        nth = turns % ends[-1]
        picked = np.empty(len(units), np.int64)
        usual = nth >= ends[0]
        picked[~usual] = ranks[trimmed.differing].ravel()[nth_column(listed, units[~usual], nth[~usual])]
        stage = (nth >= ends[1:]).sum(axis=0)[usual]
        group, nth = np.divmod(nth[usual] - ends[stage, usual], in_template[stage, usual])
        slots = nth_column(templates.reshape(-1, self.groups.width), stage * len(self) + units[usual], nth)
        picked[usual] = ranks[trimmed._usual((counts.cumsum() - counts)[stage] + group), slots]
        return picked

    def first(self, limits: Floats) -> "Placement":
        """Only the first `limits[r]` units of each rank r."""
        by_group = np.minimum(limits, self.sum(axis=0))[self.groups.ranks]
        by_stage = by_group.reshape(self.groups.stages, -1, self.groups.width)
        usual = np.median(by_stage, axis=1)
        differing = np.union1d(self.differing, np.flatnonzero((by_stage != usual[:, None]).any(axis=2)))
        tables = self._widened(differing)
        kept = tables.cumsum(axis=1) <= np.vstack([usual, by_group[differing]])[:, None]
        return Placement(self.groups, tables & kept, differing)

    @cached_property
    def _usual_counts(self) -> Ints:
        """[stages]: the groups that have the template."""
        per_stage = self.groups.per_stage
        return per_stage - np.bincount(self.differing // per_stage, minlength=self.groups.stages)

    @cached_property
    def _trimmed(self) -> "Placement | None":
        """None if it is canonical already."""
        if not len(self.differing):
            return None
        stages, per_stage = self.groups.stages, self.groups.per_stage
        if 2 * len(self.differing) >= per_stage and 2 * self._usual_counts.min() <= per_stage:
            result = Placement.of_tables(self.groups, self.tables, self._index(np.arange(len(self.groups))))
        else:
            differs = (self.tables[stages:] != self.tables[self.differing // per_stage]).any(axis=(1, 2))
            if differs.all():
                return None
            result = Placement(self.groups, self.tables[np.append([True] * stages, differs)], self.differing[differs])
        vars(result)["_trimmed"] = None
        return result

    def _index(self, groups: Any) -> Any:
        """The position in `tables` of each of `groups`."""
        if not len(self.differing):
            return groups // self.groups.per_stage
        after = self.differing.searchsorted(groups, "right")
        is_listed = after > self.differing.searchsorted(groups)
        return np.where(is_listed, self.groups.stages - 1 + after, groups // self.groups.per_stage)

    def _usual(self, nth: Ints) -> Ints:
        """The number of the `nth` group that has its stage's template."""
        return nth + (self.differing - np.arange(len(self.differing))).searchsorted(nth, "right")

    def _widened(self, differing: Ints) -> Mask:
        """`tables`, as it would be if all of `differing` were listed."""
        if len(differing) == len(self.differing):
            return self.tables
        stages = self.groups.stages
        index = np.concatenate([np.arange(stages), differing // self.groups.per_stage])
        index[stages + differing.searchsorted(self.differing)] = np.arange(stages, len(self.tables))
        return self.tables[index]

    def _by_rank(self, values: Any) -> Any:
        """[stages + len(differing), width] -> [world]"""
        by_rank = values.ravel()[self.groups.dp_group_of]
        by_rank[self.groups.ranks[self.differing]] = values[self.groups.stages :]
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


def _side_by_side(tables: np.ndarray) -> np.ndarray:
    """[groups, units, width] -> [units, groups * width]"""
    groups, units, width = tables.shape
    return tables.swapaxes(0, 1).reshape(units, groups * width)
