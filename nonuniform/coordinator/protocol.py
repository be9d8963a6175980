"""The messages between the coordinator and its workers, agents and operators. See docs/protocol.md."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nonuniform.checkpoint.commit import Verdict
from nonuniform.coordinator.devices import Choice
from nonuniform.message import Message

Json = dict[str, Any]
MOST_DIRECT_RANKS = 256
"""In a larger job, workers reach the coordinator through their agent. They then cannot outlast its hanging."""


def beat_seconds(heartbeat_seconds: float) -> float:
    """How often each end of a connection shows that it is alive."""
    return min(heartbeat_seconds / 5, 1.0)


def coordinator_patience(heartbeat_seconds: float) -> float:
    """How long a silent connection to the coordinator is kept. If that lives, it has evicted the other end by then."""
    return max(3 * heartbeat_seconds, 5.0)


def lease_seconds(heartbeat_seconds: float) -> int:
    """How long etcd keeps a silent coordinator in office. It grants whole seconds, and usually no fewer than 2."""
    return max(math.ceil(heartbeat_seconds), 2)


# From the coordinator to anyone.


class Alive(Message):
    heartbeat_seconds: float


class End(Message):
    """The receiver's part in the job is over."""

    status: str
    """done, stopped, error, refused (bad input), fenced (the job goes on without it) or stuck (likewise)."""
    message: str


class Answer(Message):
    """The reply to a request that needs no data. Replies with data are its subclasses."""


# From a worker, with the coordinator's answers.


class Heartbeat(Message):
    activity: str
    ticks: int
    """Rises whenever the training thread makes progress."""
    behind: bool
    """Whether the training thread has yet to take up the current generation."""
    stepping: bool = False
    """Whether it is inside a transaction, where the job may expect progress, and not in a script's own code."""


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
    sizes: Json | None = None
    """The arguments of its `Job` from which each rank works out the division of a step by itself."""


class Joining(Answer):
    faults: dict[int, Json]
    """The rank's injected faults that have yet to fire, by their index in the schedule."""
    heartbeat_seconds: float
    etcd: bool
    """Whether another host may take over the coordinator."""


class AskOwnGroup(Message):
    """A script is about to make a process group of its own, which needs every rank."""


class OwnGroup(Answer):
    late: bool
    """Whether the other ranks are past that point."""


class AskStands(Message):
    generation: int
    out_of_memory: bool = False
    """Whether the rank has run out of memory. The coordinator may then park its replica, which ends the generation."""
    is_lending: bool = False
    """Whether its step has loans, pooled teams or wider passes. The coordinator may then turn those off instead."""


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


class StageTimes(NamedTuple):
    """A rank's seconds of a step in a pipeline."""

    replica: int
    waited: float
    """For other stages' results."""
    ended: float
    """From the step's start to the end of its last forward or backward."""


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
    has_worked: bool = False
    """Whether the worker has done its share of an earlier step."""
    memory: int = 0
    """The most bytes that the worker has had in use on its device."""
    peak_flops: float | None = None
    """Of its device, if that is known."""
    stage: tuple[int, float, float] | None = None
    """Its `StageTimes`, if it has run a part of a pipeline."""


class Broken(Message):
    """A collective has failed. That blames no rank, since a live peer may only have passed the failure on."""

    generation: int
    reason: str


class Working(Message):
    """The rank starts a pass of the step that `NewGeneration.watched` names."""

    generation: int
    samples: tuple[int, int]
    """The start and the end of their range."""


class Probed(Message):
    """The rank has exchanged data with its partner."""

    generation: int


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


class DrainRefused(Message):
    """From the leader: the job would not fit without these ranks."""

    ranks: list[int]
    reason: str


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
    failure: str
    """The name of a `policy.Failure`."""


class Failed(Message):
    """The worker's program has raised an error. Unless it is a newcomer, the job saves and ends."""

    status: Literal["error", "refused"]
    message: str
    stays: bool = False
    """Whether the worker will take part in that save."""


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
    world: int
    """The ranks that the job may have."""
    epoch: int
    """Of the coordinator."""
    commits: int
    """The number of the last commit."""
    purpose: Literal["train", "probe", "save"] = "train"
    """In a probe, pairs of ranks test their links. A save is the job's last act, and needs no communicator."""
    pairs: Sequence[tuple[int, int]] = ()
    """Of a probe."""
    parked: Sequence[int] = ()
    """The members that are to hold nothing, because their replica ran out of memory."""
    plain_shares: bool = False
    """Whether to do without loans, pooling and wider passes, because a rank ran out of memory with them."""
    watched: int | None = None
    """A step in which ranks have failed. In it, the members say which samples they take."""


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
    number: int = 0
    """It counts the job's commits."""
    step: int = 0
    """The last committed step, with this commit."""
    save_first: bool = False
    """Whether the checkpoint must be whole before the next attempt, which may cost the last copy of some units."""


class Mail(Message):
    key: str
    value: str


# A worker's first message on each connection.


@dataclass
class Past:
    """What a worker that connects again has heard and said. A new coordinator rebuilds the job from these."""

    joined: bool = False
    """Whether its `Join` was answered."""
    generation: NewGeneration | None = None
    admitted: int = 0
    """The number of its first generation."""
    commits: int = 0
    """Of steps, regroupings and loads."""
    has_worked: bool = False
    commit: Commit | None = None
    """The last one."""
    vote: Vote | None = None
    """In `generation`, and not yet answered."""
    report: Report | None = None
    """Its own account of that vote's transaction."""
    verdicts: list[Verdict] = field(default_factory=list)
    """The last few."""


class WorkerHello(Message):
    run: str
    rank: int
    incarnation: int
    pid: int
    host: str
    past: Past | None = None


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
    inputs: Sequence[tuple[str, str]] = ()
    """The name and digest of each thing that every host must have alike, such as the data."""

    def differences(self, job: "Launch") -> list[str]:
        """The names of the inputs that are not those of `job`."""
        return [name for (name, ours), (_, theirs) in zip(self.inputs, job.inputs, strict=False) if ours != theirs]


class Slot(Message):
    """The part of the coordinator's record of a rank that the rank's agent keeps for a successor."""

    rank: int
    incarnation: int
    status: Literal["occupied", "empty", "finished"]
    """A `finished` worker has left the job, and may still have work of its own."""
    restarts: int
    device_errors: int
    leaving: bool
    gpu: str | None
    visible: list[str] | None


@dataclass
class Record:
    """What a successor cannot learn from the workers or the log. Every agent keeps a copy."""

    settings: Json | None = None
    sizes: Json | None = None
    """As in `Join`."""
    by_invitation: bool = False
    """Whether newcomers wait until the members ask for them."""
    own_group: bool = False
    """Whether the script's start-up uses a process group of its own, which cannot outlive a rank."""
    generation: int = 0
    stepped: bool = False
    """Whether the job is past step 0."""
    longest_step: int = 0
    """Of the recent steps, in seconds, rounded up to a power of two."""
    newest: int | None = None
    """The step of the newest checkpoint."""
    stopping: bool = False
    finishing: bool = False
    """Whether some worker's program has returned."""
    trained: bool = False
    """Whether a member's has."""
    ending: tuple[str, str] | None = None
    """The status and message with which the job ends, once it has saved."""
    choice: Choice | None = None
    fired: list[int] = field(default_factory=list)
    """The indices of the injected faults that have fired in this launch."""
    parked: list[int] = field(default_factory=list)
    plain_shares: bool = False
    orphans: list[list[int]] = field(default_factory=list)
    """The ranks of each host that was lost and has not been replaced."""
    hosting: list[int] = field(default_factory=list)
    """The ranks on the coordinator's host."""


class Remember(Message):
    version: tuple[int, int]
    """The coordinator's epoch, and a count."""
    record: Record


class Exited(Message):
    rank: int
    incarnation: int
    code: int
    """The exit status, or minus the signal."""


class AgentHello(Message):
    launch: Launch
    ranks: list[int]
    """Empty for a spare."""
    run: str | None
    """None unless the agent is reconnecting."""
    watch: bool
    """Whether it wants the events."""
    hosting: bool = False
    """Whether it runs this coordinator."""
    slots: Sequence[Slot] = ()
    exits: Sequence[Exited] = ()
    """Of the workers that `slots` still count on."""
    remembered: Remember | None = None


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
    stacks: bool = False
    """Whether the worker first prints the stacks of its threads."""


class HostLeaving(Message):
    """Drain all of this agent's ranks."""


# Between the coordinator and the process that supervises it, which also use `Alive`, `Logged` and `End`.


class Serve(Message):
    """Start a coordinator. A running one sends this to say how its successor is to be started."""

    run: str
    secret: str
    enrols: bool
    """Whether it may hand the secret to hosts that have no other way to get it."""
    watch: bool = False
    """Whether the supervisor wants the events."""
    enrols_first: bool = False
    """Whether the job's first agent is among those hosts, because it is not the supervisor."""
    epoch: int = 1
    successor: bool = False
    """Whether the job has begun under an earlier coordinator."""
    elected: bool = False
    """Whether it is at another address than the job's first."""
    hosts: int = 1
    heartbeat_seconds: float = 10
    etcd: str | None = None


class Serving(Message):
    pid: int


class Stop(Message):
    """Save and end."""


# Between an agent and its fork server, which also use `Kill` and `Exited`.


class Fork(Message):
    """Start a worker."""

    rank: int
    incarnation: int
    launch: Launch
    coordinator: tuple[str, int] | None
    """None if the worker is to use the relay."""
    relay: str
    """The address of the agent's relay to the coordinator."""
    secret: str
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


class AskLaunch(Message):
    """For a spare. It is answered with `Rejoining`."""

    run: str


class AskRejoin(Message):
    run: str
    rank: int


class Rejoining(Answer):
    launch: Launch | None
    """Given if the rank's host is gone. The caller then becomes its agent."""
