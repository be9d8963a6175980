"""Samples that are read ahead are the right ones, however a failure changes a replica's part."""

import threading

import numpy as np
import pytest

from moe.data.read_ahead import ReadAhead


class Positions:
    def __init__(self):
        self.awaited = []

    def batch(self, positions):
        if threading.current_thread() is threading.main_thread():
            self.awaited.append(positions)
        return np.array(positions)


def test_only_the_first_step_is_read_in_line():
    samples = Positions()
    ahead = ReadAhead(samples.batch)
    for start in range(0, 80, 8):
        for part in (range(start + 2, start + 4), range(start + 4, start + 5)):
            assert ahead.read(part, range(start, start + 8)).tolist() == list(part)
    assert samples.awaited == [range(2, 4), range(4, 5)]


@pytest.mark.parametrize("seed", range(10))
def test_wrong_guesses_are_neither_used_nor_kept(seed):
    random, ahead, start = np.random.default_rng(seed), ReadAhead(Positions().batch), 0
    for _ in range(200):
        step = range(start, start + int(random.integers(6, 9)))
        part = step[slice(*sorted(random.integers(0, 9, 2)))]
        assert ahead.read(part, step).tolist() == list(part) and len(ahead._ahead) < 10
        start = int(random.choice([step.stop, start, start // 2], p=[0.85, 0.1, 0.05]))
