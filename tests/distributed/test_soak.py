"""A short slice of scripts/checks/soak.py."""

import itertools

import pytest
from soak import draw_options, endure, soak

from nonuniform.config.schema import RandomFaults


@pytest.mark.parametrize("seed", [0, 5, 8])
@pytest.mark.slow
def test_random_faults(fork_server, tmp_path, seed):
    result = soak(fork_server, tmp_path, draw_options(seed, steps=30), steps=30)
    assert result.faults.total() >= 3


@pytest.mark.slow
def test_survivors_do_not_grow_over_many_generations(fork_server, tmp_path):
    assert endure(fork_server, tmp_path, kills=10).compared >= 2


def test_a_schedule_is_seeded_and_keeps_its_limits():
    settings = {"mean_steps_between": 50, "repair_steps": 20, "until_step": 50_000, "actions": {"kill": 3, "hang": 1}}
    faults = RandomFaults(**settings, most_at_once=8).schedule(world=16)
    assert faults == RandomFaults(**settings, most_at_once=8).schedule(16) != RandomFaults(**settings).schedule(16)
    actions = [each.action for each in faults]
    assert actions.count("kill") == pytest.approx(750, rel=0.1) and actions.count("hang") == pytest.approx(250, rel=0.2)
    steps = [each.step for each in RandomFaults(**settings).schedule(16) if each.action != "rejoin"]
    assert min(later - earlier for earlier, later in itertools.pairwise(steps)) > 20
