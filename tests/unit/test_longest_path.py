"""The benchmarks' longest path, on traces that can be worked out by hand."""

import pytest
from benchmarks.paths import Path, longest_path


def collective(seconds, name):
    return [(seconds, "compute", []), (0, "launch", [name]), (0, "wait", [name])]


def test_collectives_wait_for_their_slowest_rank():
    end = [(0, "passes", []), (1, "step", [])]
    traces = {0: [*collective(1, "a"), *collective(5, "b"), *end], 1: [*collective(3, "a"), *collective(2, "b"), *end]}
    assert longest_path(traces) == Path(step=9, passes=8, compute=6)


def test_work_between_a_launch_and_its_wait_hides_a_late_peer():
    lender = [(4, "launch", ["out"]), (2, "launch", ["back"]), (0, "wait", ["back"]), (1, "passes", [])]
    helper = [(3, "launch", ["out"]), (3, "wait", ["out"]), (1, "launch", ["back"]), (0, "passes", [])]
    path = longest_path({0: lender, 1: helper})
    assert (path.passes, path.compute) == (8, 3)


def test_traces_that_wait_for_each_other_are_refused():
    with pytest.raises(ValueError, match="wait for each other"):
        longest_path({0: collective(1, "a") + collective(1, "b"), 1: collective(1, "b") + collective(1, "a")})
