"""What each worker launched and which rules it broke, and the verdict on a whole job."""

import contextlib
import graphlib
import itertools
import os
from functools import cache

FOLDER = "STAND_IN_FOLDER"


@cache
def _file(kind):
    return os.open(f"{os.environ[FOLDER]}/{os.getpid()}.{kind}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def violate(rule):
    """Fail the test. Raising would not do: the product may take any error for a failure, and survive it."""
    os.write(_file("violations"), f"rank {os.environ['RANK']}: {rule}\n".encode())


def launched(names):
    """Record a launch by its names. It shares one with each peer's launch that it waits for."""
    with contextlib.suppress(OSError):  # A test of a full disk cuts the record short.
        os.write(_file("launches"), f"{' '.join(names)}\n".encode())


def got_junk():
    """Record that a peer's abort ended a kernel of this rank, which has not aborted yet."""
    os.write(_file("junk"), b"\n")


def count_junk(folder):
    return sum(path.stat().st_size for path in folder.glob("*.junk"))


def check(folder):
    """Raise if a rule was broken, or if the launches have no one order. Returns their number."""
    broken = sorted({line for path in folder.glob("*.violations") for line in path.read_text().splitlines()})
    assert not broken, "\n".join(broken)
    whole_lines = (path.read_text().split("\n")[:-1] for path in folder.glob("*.launches"))
    workers = [[line.split() for line in lines] for lines in whole_lines]
    assert_one_order(workers)
    return sum(map(len, workers))


def assert_one_order(workers):
    """`workers` has each process's launches in turn. Launches with a name in common are one collective."""
    parents = {}

    def collective(name):
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = parents[parent]
            name = parent
        return name

    for names in itertools.chain(*workers):
        for name in names[1:]:
            parents[collective(name)] = collective(names[0])
    order = graphlib.TopologicalSorter()
    for launches in workers:
        for earlier, later in itertools.pairwise(collective(names[0]) for names in launches):
            order.add(later, earlier)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        raise AssertionError(f"ranks launched these in different orders: {error.args[1][:8]}") from None
