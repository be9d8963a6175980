"""A placement is stored as a template and the groups that differ. It must behave as its whole table would."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_partition import domain_counts, random_layout, random_planner

from nonuniform.partition.encoding import decode, encode
from nonuniform.partition.layout import Scope
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
seeds = st.integers(0, 2**32 - 1)
WHOLE_SCOPES = [Scope.RANK, Scope.REPLICA, Scope.GROUP]


def random_table(rng, groups):
    """[5, world], in which none, a few or all of the groups differ from the rest."""
    tables = np.tile(rng.random((5, groups.width)) < 0.5, (len(groups), 1, 1))
    differing = rng.random(len(groups)) < rng.choice([0, 0.2, 1])
    tables[differing] = rng.random(tables[differing].shape) < 0.4
    table = np.empty((5, groups.ranks.size), bool)
    table[:, groups.ranks] = tables.swapaxes(0, 1)
    return table


@seeded
@given(seeds, st.sampled_from(WHOLE_SCOPES))
def test_every_operation_equals_numpys(seed, scope):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    groups = layout.scopes[scope]
    tables = [random_table(rng, groups) for _ in range(3)]
    ranks, units = rng.random(layout.world) < 0.8, rng.random((5, 1)) < 0.8

    def formula(one, two, three):
        return (one & ~two | three & ranks) & units

    table, placement = formula(*tables), formula(*(Placement.of(groups, each) for each in tables))
    assert isinstance(placement, Placement) and np.array_equal(placement, table)
    for axis in (None, 0, 1):
        assert np.array_equal(placement.sum(axis), table.sum(axis))
        assert np.array_equal(placement.any(axis), table.any(axis))
    some = rng.integers(layout.world, size=3)
    for key in ((slice(None), some), (slice(None), some[0]), (np.arange(3), some), 2, (slice(1, 3), slice(0, 1))):
        assert np.array_equal(placement[key], table[key])
    assert sorted(zip(*placement.entries(), strict=True)) == list(map(tuple, np.argwhere(table)))
    for limit in (1, 2, 3):
        assert np.array_equal(placement.domain_counts(limit), np.minimum(domain_counts(layout, table), limit))
    limits = np.where(rng.random(layout.world) < 0.3, rng.integers(4, size=layout.world), 2)
    assert np.array_equal(placement.first(limits), table & (table.cumsum(axis=0) <= limits))
    for unit in np.flatnonzero(table.any(axis=1)):
        holders = np.flatnonzero(table[unit])
        assert sorted(placement.pick(np.full(len(holders), unit), 7 + np.arange(len(holders)))) == list(holders)

    # Ranks that came to it in different ways must agree on its digest, and on each unit's source.
    afresh, held = Placement.of(groups, table), np.flatnonzero(table.any(axis=1))
    assert placement.key == afresh.key and np.array_equal(placement.pick(held, held), afresh.pick(held, held))
    table[0, some[0]] ^= True
    assert Placement.of(groups, table).key != placement.key


@settings(seeded, max_examples=30)
@given(seeds)
def test_a_plan_survives_its_encoding(seed):
    rng = np.random.default_rng(seed)
    planner = random_planner(rng)
    speeds = np.append(1, rng.choice([0, 0.5, 1, 1, 1], planner.layout.world - 1))
    plan = Plan.settled(planner, planner.target(speeds))
    placements, arrays = decode(planner, encode(planner, [plan.computing, plan.holders, plan.owners], {"s": speeds}))
    assert Plan(planner.layout, arrays["s"], *placements).digest == plan.digest


@pytest.mark.parametrize("scope", WHOLE_SCOPES)
def test_groups_follow_the_layout_and_not_the_ranks_numbers(scope):
    for seed in range(20):
        layout = random_layout(np.random.default_rng(seed))
        in_ep_group = layout.ep // layout.tp
        group, slot = {
            Scope.RANK: (layout.replica * layout.tp + layout.slot, 0 * layout.slot),
            Scope.REPLICA: (layout.replica, layout.slot),
            Scope.GROUP: (layout.replica // in_ep_group, layout.replica % in_ep_group * layout.tp + layout.slot),
        }[scope]
        for rank in range(layout.world):
            assert sorted(layout.group(scope, rank)) == np.flatnonzero(group == group[rank]).tolist()
            assert sorted(layout.dp_group(scope, rank)) == np.flatnonzero(slot == slot[rank]).tolist()
