"""What each rank was doing when."""

from collections import defaultdict

from moe.report.log import End, Event, Layout, RankEvent, Start, Step

SLOW_BELOW = 0.95  # of the fastest rank's speed
WORKING = ("training", "slow", "draining")

Span = tuple[float, float, str]  # from, to, state


class Timeline:
    """A rank is starting, training, slow, draining, failed or out."""

    def __init__(self) -> None:
        self.world = 0  # ranks of this launch, working or not
        self.working = 0
        self.healthy = True
        self._past: dict[int, list[Span]] = defaultdict(list)
        self._now: dict[int, tuple[float, str]] = {}
        self._members: set[int] | None = None  # unknown until a layout is logged
        self._measured_slow: set[int] = set()
        self._asked: dict[int, str] = {}  # slow or draining, until the rank's process is replaced
        self._changed = False
        self._time = 0.0

    def add(self, event: Event) -> None:
        if isinstance(event, Step):
            if self._changed:
                self._settle(event.time)
        else:
            self._changed = True
            self._change(event)
        self._time = event.time

    def spans(self) -> dict[int, list[Span]]:
        spans = {rank: list(past) for rank, past in self._past.items()}
        for rank, (since, state) in self._now.items():
            spans.setdefault(rank, []).append((since, self._time, state))
        return dict(sorted(spans.items()))

    def _change(self, event: Event) -> None:
        if isinstance(event, Start):
            self._stop(self._time)  # a launch that was killed ended with its last event
            for rank in range(event.world):
                self._set(rank, "starting", event.time)
        elif isinstance(event, End):
            self._stop(event.time)
        elif isinstance(event, Layout):
            self._members = event.ranks
            speeds = event.speeds or {}
            limit = SLOW_BELOW * max(speeds.values(), default=0)
            self._measured_slow = {rank for rank, speed in speeds.items() if speed < limit}
        elif isinstance(event, RankEvent):
            if state := {"worker": "starting", "failure": "failed", "left": "out"}.get(event.event):
                self._set(event.rank, state, event.time)
                self._asked.pop(event.rank, None)
                if self._members and event.event != "worker":
                    self._members.discard(event.rank)
            elif event.event == "drain" or event.action == "slow":
                self._asked[event.rank] = "draining" if event.event == "drain" else "slow"

    def _settle(self, time: float) -> None:
        """A commit shows that the layout's ranks, and no others, are at work."""
        members = self._members
        if members is None:
            members = {rank for rank, (_, state) in self._now.items() if state not in ("failed", "out")}
        for rank in members:
            self._set(rank, self._asked.get(rank, "slow" if rank in self._measured_slow else "training"), time)
        for rank in self._now.keys() - members:
            if self._now[rank][1] in WORKING:
                self._set(rank, "out", time)
        self.world, self.working = len(self._now), len(members)
        self.healthy = all(state == "training" for _, state in self._now.values())
        self._changed = False

    def _set(self, rank: int, state: str, time: float) -> None:
        since, old = self._now.setdefault(rank, (time, state))
        if old != state:
            self._past[rank].append((since, time, old))
            self._now[rank] = (time, state)

    def _stop(self, time: float) -> None:
        for rank, (since, state) in self._now.items():
            self._past[rank].append((since, time, state))
        self._now, self._members, self._measured_slow, self._asked = {}, None, set(), {}
