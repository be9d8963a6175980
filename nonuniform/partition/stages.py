"""Which layers make up each chunk of a pipeline, and which stage of each team runs it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Layout, Mask, Scope
from nonuniform.partition.placement import Placement


def chunk_stages(layout: Layout, speeds: Floats) -> Ints:
    """[teams, chunks]: the stage that runs each chunk, given the ranks' `speeds` [world].

    A chunk whose own stage has no working rank goes to the stage with the fewest chunks for its speed, or the nearest.
    """
    stage_speeds = layout.by_team(speeds).sum(axis=2)
    stages = np.tile(np.arange(layout.chunks) % layout.pp, (layout.teams, 1))
    for team in np.flatnonzero(stage_speeds.any(axis=1) & ~stage_speeds.all(axis=1)):
        working = np.flatnonzero(stage_speeds[team])
        counts = np.full(len(working), layout.interleave)
        for chunk in np.flatnonzero(stage_speeds[team, stages[team]] == 0):
            load = ((counts + 1) / stage_speeds[team, working]).round(9)
            taker = np.lexsort((np.abs(working - stages[team, chunk]), load))[0]
            stages[team, chunk] = working[taker]
            counts[taker] += 1
    return stages


def running(layout: Layout, stages: Ints, chunks: Sequence[int]) -> Mask:
    """[world]: the ranks, working or not, whose stage runs one of `chunks`. `stages` is from `chunk_stages`."""
    return _running_stages(layout, stages, chunks)[layout.team, layout.stage]


def working_ranks(
    layout: Layout, speeds: Floats, others: Mask | bool = False
) -> Callable[[Scope, tuple[int, ...]], Placement]:
    """For a scope and some chunks: the working ranks, and `others`, of the stages that run those, as a single row."""
    stages, working = chunk_stages(layout, speeds), (speeds > 0) | others

    @cache
    def ranks(scope: Scope, chunks: tuple[int, ...]) -> Placement:
        return Placement.of(layout.scopes[scope], (working & running(layout, stages, chunks))[None])

    return ranks


def whole_replicas(layout: Layout, speeds: Floats) -> Mask:
    """[teams, team_size]: the replicas that can take samples, as they have a working rank wherever their team has."""
    working = _working(layout, speeds)
    needed = np.any(working, axis=2, keepdims=True)
    return np.all(working | ~needed, axis=1) & np.any(working, axis=(1, 2))[:, None]


def with_whole_replicas(layout: Layout, speeds: Floats) -> Floats:
    """`speeds`, with stages parked so that each team that has a working rank has a replica that can take samples.

    If all replicas of a team have lost a stage, the team gives up the stages that its fastest replica has lost.
    """
    lacking = ~np.any(whole_replicas(layout, speeds), axis=1)
    fastest = layout.by_replica(speeds).sum(axis=1).reshape(layout.teams, -1).argmax(axis=1)
    kept = _working(layout, speeds)[np.arange(layout.teams), :, fastest] | ~lacking[:, None]
    return speeds * kept[layout.team, layout.stage]


def pipeline_speeds(layout: Layout, speeds: Floats) -> Floats:
    """[dp]: the speed of each replica's slowest stage, divided by the number of stages' chunks that it runs."""
    counts = (chunk_stages(layout, speeds)[:, :, None] == np.arange(layout.pp)).sum(axis=1)
    loads = counts.T.repeat(layout.team_size, axis=1) / layout.interleave
    stage_speeds = layout.by_stage(speeds).sum(axis=2)
    return np.divide(stage_speeds, loads, out=np.full_like(loads, np.inf), where=loads > 0).min(axis=0)


class Section:
    """The EP groups that run some chunks, seen as a job of one stage. A placement policy is asked about that job."""

    def __init__(self, layout: Layout, stages: Ints, chunks: Sequence[int]) -> None:
        """`stages` is from `chunk_stages`."""
        self._whole = self.layout = layout
        self.ranks = self._home_ranks = np.arange(layout.world)
        """The job's rank for each of the section's."""
        if layout.pp > 1:
            team, stage = np.nonzero(_running_stages(layout, stages, chunks))
            own_stages, by_team = np.array(chunks) % layout.pp, layout.by_team(self.ranks)
            self.ranks = by_team[team, stage].ravel()
            self._home_ranks = by_team[team, np.where(np.isin(stage, own_stages), stage, own_stages[0])].ravel()
            self.layout = _one_stage(layout, layout.domain[self.ranks].tobytes())

    def cut(self, placement: Placement, scope: Scope) -> Placement:
        """The section's part of the job's `placement`."""
        return self._cut(placement, scope, self.ranks)

    def cut_home(self, placement: Placement, scope: Scope) -> Placement:
        """Like `cut`, for a healthy job's placement: a stage that has taken the chunks over stands for their own."""
        return self._cut(placement, scope, self._home_ranks)

    def embed(self, placement: Placement, scope: Scope) -> Placement:
        """The section's `placement` as one of the job, in which the other groups have nothing."""
        if self.layout is self._whole:
            return placement
        groups = self._whole.scopes[scope]
        sources = np.full(len(groups), -1)
        sources[groups.group_of[self.ranks[placement.groups.ranks[:, 0]]]] = np.arange(len(placement.groups))
        return placement.regrouped(groups, sources)

    def _cut(self, placement: Placement, scope: Scope, ranks: Ints) -> Placement:
        if self.layout is self._whole:
            return placement
        groups = self.layout.scopes[scope]
        return placement.regrouped(groups, placement.groups.group_of[ranks[groups.ranks[:, 0]]])


@lru_cache(256)  # A layout works out its groups only once.
def _one_stage(layout: Layout, domains: bytes) -> Layout:
    domain = np.unique(np.frombuffer(domains, np.int64), return_inverse=True)[1]
    return replace(Layout.in_order(layout.tp, layout.ep, domain), degrees=layout.degrees)


def _running_stages(layout: Layout, stages: Ints, chunks: Sequence[int]) -> Mask:
    """[teams, pp]"""
    return (stages[:, list(chunks), None] == np.arange(layout.pp)).any(axis=1)


def _working(layout: Layout, speeds: Floats) -> Mask:
    """[teams, pp, team_size]: the TP groups that have a working rank."""
    return np.any(layout.by_team(speeds > 0).reshape(layout.teams, layout.pp, layout.team_size, -1), axis=3)
