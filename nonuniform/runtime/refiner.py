"""Thorough planning, which can take a minute, out of the way of training."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping

from nonuniform.partition.layout import Floats
from nonuniform.partition.planner import Placements, Planner, Target
from nonuniform.processes import PYTHON, die_with_parent, python_environment

SMALL = 2048
"""Up to this many measured units times ranks, planning is over before a process would have started."""


def refine(planner: Planner, speeds: Floats, previous: Placements, loads: Mapping[str, Floats]) -> Target:
    """Call it on a background thread. A large job is planned in a child, so as not to hold the interpreter lock."""
    if sum(map(len, loads.values())) * len(speeds) > SMALL:
        try:
            # Both ends of this pipe are this rank's own.
            request = pickle.dumps((planner, speeds, dict(previous), dict(loads)))
            answer = subprocess.run([*PYTHON, __name__], input=request, capture_output=True, env=python_environment())
            return pickle.loads(answer.stdout)
        except (pickle.PickleError, AttributeError, TypeError, EOFError, OSError):
            pass  # A policy that only this process has, or an error that is better raised here.
    return planner.target(speeds, previous, loads, thorough=True)


if __name__ == "__main__":
    die_with_parent()
    os.nice(10)
    given, *arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(given.target(*arguments, thorough=True), sys.stdout.buffer)
