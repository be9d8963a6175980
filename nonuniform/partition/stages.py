"""Which layers make up each chunk of a pipeline, and which stage of each team runs it."""

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Layout


def chunk_stages(layout: Layout, speeds: Floats) -> Ints:
    """[teams, chunks]: the stage that runs each chunk, given the ranks' `speeds` [world].

    A chunk whose own stage has no working rank goes to the stage with the fewest chunks for its speed, or the nearest.
    """
    stage_speeds = layout.by_stage(speeds).reshape(layout.pp, layout.teams, -1).sum(axis=2).T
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
