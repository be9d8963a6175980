"""Keeping the communicators that a change of membership did not touch.

A communicator can serve the next generation if all its members are still there, have started the same number of
collectives on it, and have seen them end. Only idle ones are kept, so that an abort never waits for one.

A failure stops the ranks of a healthy TP group at different collectives. So those that are behind first make up the
missing ones, on zeros. Other groups do not, because a rank would not know in which order to start theirs.
"""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from nonuniform.comm.communicator import Communicator, Generation
from nonuniform.comm.group import Call, Group
from nonuniform.errors import Interrupted


class Kept(NamedTuple):
    communicator: Communicator
    history: str
    """Equal on two members if they have started the same collectives on it."""


class _Grace:
    """The `Guard` of a communicator whose generation has ended, while its members catch up."""

    def __init__(self) -> None:
        self.over = False

    def check(self) -> None:
        if self.over:
            raise Interrupted

    def fail(self, reason: str) -> None:
        self.over = True


class CatchUp:
    """Brings the ranks of a TP group to the same collective.

    The mesh's thread calls `arrange` or `decline`, and the training thread `make_up`, since it alone launches.
    """

    def __init__(self) -> None:
        self._missing: Future[tuple[Group, list[Call]] | None] = Future()
        self._made_up = threading.Event()

    def arrange(self, group: Group | None, ranks: Sequence[int], rank: int, mail: Generation, seconds: float) -> bool:
        """Whether `group` has caught up and is idle within `seconds`. The members talk in the next generation, `mail`.

        `group` is None if this rank has not connected it.
        """
        deadline = time.monotonic() + seconds

        def left() -> float:
            return max(deadline - time.monotonic(), 0)

        while group is not None and group.launching and left():
            time.sleep(0.001)
        usable = group is not None and not group.launching and not group.in_doubt
        told = [group.launches, list(map(_plain, group.recent))] if group and usable else None
        mail.post(f"started/{rank}", json.dumps(told).encode(), ranks[:1])
        grace = _Grace()
        try:
            if rank == ranks[0]:
                _tell_what_is_missing(ranks, [json.loads(mail.fetch(f"started/{r}", left())) for r in ranks], mail)
            missing = json.loads(mail.fetch("missing", left()))
            if missing is None or group is None or group.communicator is None:
                return False
            if missing:
                group.communicator.guard = grace
                self._missing.set_result((group, [Call(m, getattr(torch, d), s, a) for m, d, s, a in missing]))
                if not self._made_up.wait(left()):
                    return False
            return group.is_idle(left()) and not grace.over
        except Interrupted:
            return False
        finally:
            grace.over = True

    def decline(self) -> None:
        """Let the training thread go on, unless `arrange` has given it work."""
        if not self._missing.done():
            self._missing.set_result(None)

    def make_up(self) -> None:
        """Wait until it is known which collectives this rank has missed, and start them."""
        if (missing := self._missing.result()) is None or self._made_up.is_set():
            return
        group, calls = missing
        with suppress(Interrupted, torch.OutOfMemoryError):  # Its count then differs, and the group is rebuilt.
            for call in calls:
                group.make_up(call)
        self._made_up.set()


def agree(
    generation: Generation, rank: int, groups: Mapping[str, Sequence[int]], kept: Mapping[str, Kept]
) -> list[str]:
    """The names of those `groups` whose ranks have all kept the communicator, with the same history."""
    for name, ranks in groups.items():
        generation.post(f"kept/{name}/{rank}", kept[name].history.encode() if name in kept else b"", ranks[:1])
    for name, ranks in groups.items():
        if rank == ranks[0]:
            histories = {generation.fetch(f"kept/{name}/{member}") for member in ranks}
            generation.post(f"reuse/{name}", histories.pop() if len(histories) == 1 else b"", ranks)
    return [name for name in groups if generation.fetch(f"reuse/{name}")]


def _plain(call: Call) -> list[Any]:
    return [call.method, str(call.dtype).removeprefix("torch."), call.shapes, call.arguments]


def _tell_what_is_missing(ranks: Sequence[int], told: list[Any], mail: Generation) -> None:
    """`told` has each member's number of launches and its recent calls, or None if it does not know them."""
    least = None if None in told else min(launches for launches, _ in told)
    if least is None or any(launches - len(recent) > least for launches, recent in told):
        return mail.post("missing", b"null", ranks)
    started = [recent[len(recent) - (launches - least) :] for launches, recent in told]
    for member, rank in enumerate(ranks):
        missing = []
        for nth in range(len(started[member]), max(map(len, started))):
            missing.append(_counterpart(member, [calls[nth] if nth < len(calls) else None for calls in started]))
        mail.post("missing", json.dumps(missing).encode(), [rank])


def _counterpart(member: int, calls: list[Any]) -> list[Any]:
    """The call by which `member` completes a collective. `calls` has each member's, or None if it has not begun."""
    method, dtype, shapes, _ = call = next(call for call in calls if call is not None)
    if method != "all_to_all":
        return call
    receive = [0 if other is None else other[3][1][member] for other in calls]
    send = [0 if other is None else other[3][0][member] for other in calls]
    return [method, dtype, [[sum(rows), *shapes[0][1:]] for rows in (receive, send)], [receive, send]]
