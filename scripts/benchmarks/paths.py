"""The longest path through a step's real dependencies, in CPU time.

A rank's trace lists its launches and waits, each with the training thread's CPU time since the entry before. A wait
ends once all peers of that operation have launched it. So a step is timed as if each rank had a core of its own, and
messages took no time.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from nonuniform.comm.communicator import Parts, Work
from nonuniform.comm.group import Group, Pending
from nonuniform.state.gradients import GradientSync

Entry = tuple[float, str, list[str]]
"""Seconds, then `launch`, `wait` or a milestone, then the operation's names. It shares one with each peer.

The seconds of a `launch` are its own, and so are those of `sum`, with which the thread ends an operation.
"""


class Path(NamedTuple):
    """In seconds from the step's beginning."""

    step: float
    """To the end of the update."""
    passes: float
    """To the end of the last backward."""
    compute: float
    """Those of `passes` that the busiest rank spends outside launches, waits and sums."""


class Tracer:
    """Making one wraps the launches and waits of this process, which must use gloo."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._since = time.thread_time()
        self._messages: WeakKeyDictionary[Group, Counter[str]] = WeakKeyDictionary()
        launch, exchange, wait, launch_rest = Group._launch, Group.start_exchange, Group.wait, GradientSync.launch_rest
        messages = Group.start_messages

        def traced_launch(group: Group, *arguments: Any) -> Work:
            names = [f"{group.name}/{group.launches}"]
            return self._launched(launch(group, *arguments), names)

        def traced_exchange(
            group: Group, values: Tensor, send: Mapping[int, int], receive: Mapping[int, int]
        ) -> Pending:
            peers = ([peer for peer, rows in each.items() if rows] for each in (send, receive))
            return self._sent(group, exchange(group, values, send, receive), *peers)

        def traced_messages(group: Group, sends: Parts, receives: Parts) -> Pending:
            peers = ([peer for peer, _ in each] for each in (sends, receives))
            return self._sent(group, messages(group, sends, receives), *peers)

        def traced_wait(group: Group, work: Any) -> None:
            # Inside `Group.wait`, since the `slow` fault burns its extra time as that begins.
            work.wait = self._before(work.wait, "wait", work.names)
            # Polling takes CPU time in proportion to the wait's length, which depends on the other ranks' turns.
            afterwards = work._afterwards
            work.then(lambda: (self.restart_clock(), afterwards(), self._note("sum", [])))
            try:
                wait(group, work)
            finally:
                del work.wait

        Group._launch = self._before(traced_launch, "compute", [])
        Group.start_exchange = self._before(traced_exchange, "compute", [])
        Group.start_messages = self._before(traced_messages, "compute", [])
        Group.wait = traced_wait
        GradientSync.launch_rest = self._before(launch_rest, "passes", [])

    def take(self) -> list[Entry]:
        """The trace of the step that has just ended."""
        self._note("step", [])
        entries, self._entries = self._entries, []
        return entries

    def restart_clock(self) -> None:
        self._since = time.thread_time()

    def _launched(self, work: Any, names: list[str]) -> Work:
        work.names = names
        self._note("launch", names)
        return work

    def _sent(self, group: Group, pending: Pending, destinations: list[int], sources: list[int]) -> Pending:
        if pending._work is not None:
            pairs = [(group.rank, peer) for peer in destinations] + [(peer, group.rank) for peer in sources]
            self._launched(pending._work, [self._next_message(group, *pair) for pair in pairs])
        return pending

    def _next_message(self, group: Group, source: int, destination: int) -> str:
        sent, link = self._messages.setdefault(group, Counter()), f"{group.name}/{source}>{destination}"
        sent[link] += 1
        return f"{link}/{sent[link]}"

    def _before(self, function: Callable[..., Any], kind: str, names: list[str]) -> Callable[..., Any]:
        def noted(*arguments: Any) -> Any:
            self._note(kind, names)
            return function(*arguments)

        return noted

    def _note(self, kind: str, names: list[str]) -> None:
        before, self._since = self._since, time.thread_time()
        self._entries.append((self._since - before, kind, names))


def mean_trace(traces: Sequence[list[Entry]]) -> list[Entry]:
    """The first of one rank's `traces` under one plan, with each entry's mean time over all of them."""
    return [(fmean(entry[0] for entry in alike), *alike[0][1:]) for alike in zip(*traces, strict=True)]


def longest_path(traces: Mapping[int, list[Entry]]) -> Path:
    """Replay the ranks' `traces` of one step, which all begin at the same time."""
    missing = Counter(
        name for trace in traces.values() for _, kind, names in trace if kind == "launch" for name in names
    )
    reached: dict[str, float] = defaultdict(float)
    """When each operation's last launch so far happened, and when the last rank got to each milestone."""
    clocks, done = dict.fromkeys(traces, 0.0), dict.fromkeys(traces, 0)
    while any(done[rank] < len(trace) for rank, trace in traces.items()):
        before = dict(done)
        for rank, trace in traces.items():
            for seconds, kind, names in trace[done[rank] :]:
                if kind == "wait" and any(missing[name] for name in names):
                    break
                clocks[rank] += seconds
                done[rank] += 1
                if kind == "wait":
                    clocks[rank] = max([clocks[rank], *(reached[name] for name in names)])
                    continue
                missing.subtract(names)
                for name in names or [kind]:
                    reached[name] = max(reached[name], clocks[rank])
        if done == before:
            raise ValueError("these traces are not of one step: their ranks wait for each other")
    return Path(reached["step"], reached["passes"], max(map(_compute, traces.values())))


def _compute(trace: list[Entry]) -> float:
    end = max(index for index, (_, kind, _) in enumerate(trace) if kind == "passes")
    return sum(seconds for seconds, kind, _ in trace[: end + 1] if kind not in ("launch", "sum"))
