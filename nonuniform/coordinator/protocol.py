"""The messages between the coordinator and its workers, agents and operators. See docs/protocol.md."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nonuniform.coordinator.devices import Choice
from nonuniform.message import Message

Json = dict[str, Any]


def beat_seconds(heartbeat_seconds: float) -> float:
    """How often each end of a connection shows that it is alive."""
    return min(heartbeat_seconds / 5, 1.0)


def coordinator_patience(heartbeat_seconds: float) -> float:
    """How long a silent coordinator is waited for. If it lives, it has evicted whoever waits by then."""
    return max(3 * heartbeat_seconds, 5.0)


# From the coordinator to anyone.


class Alive(Message):
    heartbeat_seconds: float


class End(Message):
    """The receiver's part in the job is over."""

    status: str
    """done, stopped, error, refused (bad input), or fenced (the job goes on without it)."""
    message: str


class Answer(Message):
    """The reply to a request that needs no data. Replies with data are its subclasses."""


# From a worker, with the coordinator's answers.


class WorkerHello(Message):
    run: str
    rank: int
    incarnation: int
    pid: int
    host: str


class Heartbeat(Message):
    activity: str
    ticks: int
    """Rises whenever the training thread makes progress."""
    behind: bool
    """Whether the training thread has yet to take up the current generation."""


class AskDevice(Message):
    local_rank: int
    visible: list[str]
    """The UUIDs of the GPUs that the worker sees."""


class Device(Answer):
    gpu: str | None


class Join(Message):
    """The worker has built its model, and is ready to become a member."""

    settings: Json
    by_invitation: bool


class Joining(Answer):
    faults: dict[int, Json]
    """The rank's injected faults that have yet to fire, by their index in the schedule."""
    heartbeat_seconds: float


class AskOwnGroup(Message):
    """A script is about to make a process group of its own, which needs every rank."""


class OwnGroup(Answer):
    late: bool
    """Whether the other ranks are past that point."""


class AskStands(Message):
    generation: int


class Stands(Answer):
    stands: bool


@dataclass
class Report:
    """The leader's account of a transaction, from which the coordinator writes the log."""

    kind: Literal["step", "validation", "interlude", "skipped", "regroup", "beginning", "resume", "rollback"]
    step: int
    fields: Json = field(default_factory=dict)
    """Of its event."""
    layout: Json | None = None
    """The `layout` event, if the plan may have changed."""
    loads: list[list[int]] | None = None
    moved: int = 0
    """The bytes that migrated."""
    more_to_move: bool = False
    invite: bool = False
    """Whether waiting newcomers may join now."""
    saved: bool = False
    """Whether the state came from the run's own checkpoint of `step`."""


class Split(NamedTuple):
    """Where a rank's seconds of a step went."""

    compute: float = 0.0
    communication: float = 0.0
    data: float = 0.0
    optimizer: float = 0.0
    storage: float = 0.0


class Vote(Message):
    """The rank has all that it needs to apply the transaction by itself."""

    generation: int
    digest: int
    """Of the plan."""
    report: Report | None = None
    idle: bool = False
    """Whether a rank that is leaving has handed over everything."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    split: tuple[float, float, float, float, float] = Split()
    exposed: float = 0.0
    """The seconds for which migration held it up."""
    routed: int = 0
    communicators: tuple[int, int] = (0, 0)
    """In a generation's first vote: of those in which it is the first member, how many were kept and built."""


class Broken(Message):
    """A collective has failed. That blames no rank, since a live peer may only have passed the failure on."""

    generation: int
    reason: str


class Post(Message):
    """A small message for other members, such as an address."""

    generation: int
    key: str
    value: str
    ranks: list[int]


class FaultFired(Message):
    index: int
    step: int


class Drain(Message):
    rank: int


class Warn(Message):
    message: str


class PowerChanged(Message):
    status: str
    factor: float
    message: str


class Corrupted(Message):
    """The sender has traced wrong numbers to `rank`, or to no one rank. One member reports each finding."""

    rank: int | None
    step: int
    what: str


class Unfit(Message):
    """The worker asks to be evicted."""

    message: str
    suspect: bool = False
    """Whether a bug could cause the same on any rank."""


class Failed(Message):
    """The worker's program has raised an error, which ends the job."""

    status: Literal["error", "refused"]
    message: str


class Done(Message):
    """The worker's program has returned."""


# From the coordinator to its members.


class NewGeneration(Message):
    """It ends the generation before, and aborts any transaction that has not committed."""

    number: int
    absent: list[int]
    """The ranks that are not members."""
    changed: list[int] | None
    """The ranks that have left or joined since the generation before. None if no communicator may be kept."""
    leaving: list[int]
    invited: dict[int, int]
    """The members that joined by invitation, with the generation in which they did."""
    step: int
    """The last committed step."""
    choice: Choice


class Commit(Message):
    """All members have voted. Each must apply the transaction, even if the generation has ended since."""

    leaving: list[int]
    """The ranks that are being drained."""
    save: bool
    """Whether to start a checkpoint now."""
    saved: bool
    """Whether the committed step is in a checkpoint."""
    stop: bool
    changing: bool
    """Whether a new generation follows."""
    waiting: bool
    """Whether newcomers are ready to join."""


class Mail(Message):
    key: str
    value: str


# Between the coordinator and an agent.


@dataclass(frozen=True)
class Launch:
    """What every worker of a job runs: `function(argument)`, the former named as `module:name`."""

    function: str
    argument: Any
    world: int
    hosts: int = 1
    settings: Json | None = None
    """None if the workers will send them."""
    preload: Sequence[str] = ()
    summary: Json = field(default_factory=dict)
    """Fields for the `start` event."""
    directory: str = field(default_factory=os.getcwd)
    startup_seconds: float | None = None
    """How long the workers may take to send their settings."""


class AgentHello(Message):
    launch: Launch
    ranks: list[int]
    run: str | None
    """None unless the agent is reconnecting."""
    watch: bool
    """Whether it wants the events."""


class Welcome(Message):
    run: str


class Logged(Message):
    event: Json


class Spawn(Message):
    rank: int
    incarnation: int


class Kill(Message):
    rank: int
    incarnation: int


class Exited(Message):
    rank: int
    incarnation: int
    code: int
    """The exit status, or minus the signal."""


class HostLeaving(Message):
    """Drain all of this agent's ranks."""


# Between an agent and its fork server, which also use `Kill` and `Exited`.


class Fork(Message):
    """Start a worker."""

    rank: int
    incarnation: int
    launch: Launch
    coordinator: tuple[str, int]
    """Its address, or that of the agent's relay to it."""
    local_address: str
    """This host's address on the route to the coordinator."""
    run: str
    environment: dict[str, str]


class Preloaded(Message):
    """The imports have ended."""


# From an operator, with the coordinator's answers.


class AskStatus(Message):
    run: str


class Status(Answer):
    fields: Json


class AskDrain(Message):
    run: str
    rank: int


class AskRejoin(Message):
    run: str
    rank: int


class Rejoining(Answer):
    launch: Launch | None
    """Given if the rank's host is gone. The caller then becomes its agent."""
