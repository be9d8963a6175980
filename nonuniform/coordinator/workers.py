"""The coordinator's dealings with workers: what it does with each of their messages."""

import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict

from nonuniform.checkpoint.commit import Written
from nonuniform.coordinator import protocol
from nonuniform.coordinator.devices import NoGpuError
from nonuniform.coordinator.health import Rank
from nonuniform.coordinator.listener import Peer
from nonuniform.coordinator.membership import Membership
from nonuniform.coordinator.policy import Failure
from nonuniform.coordinator.protocol import End, Json
from nonuniform.coordinator.referee import Referee
from nonuniform.errors import InputError
from nonuniform.message import Message, encode


class Workers:
    def __init__(self, job: Membership, referee: Referee, configure: Callable[[Json], None]) -> None:
        """`configure` takes a worker's settings, or raises an `InputError`."""
        self._job, self._referee, self._configure = job, referee, configure
        self.ranks: dict[Peer, Rank] = {}

    def admit(self, peer: Peer, hello: protocol.WorkerHello) -> None:
        """Take a worker that is not a member. A member that has lost its connection may have missed a commit."""
        rank, past = self._job.ranks[hello.rank], hello.past or protocol.Past()
        expected = rank.status == "starting" and rank.incarnation == hello.incarnation and rank.worker is None
        if not expected or past.generation is not None:
            peer.on_message = lambda peer, message: None
            return peer.send(End("fenced", "its rank was given up"))
        self.attach(peer, hello)
        if past.joined:
            self._job.ready(rank)

    def attach(self, peer: Peer, hello: protocol.WorkerHello) -> None:
        rank = self.ranks[peer] = self._job.ranks[hello.rank]
        rank.worker, rank.pid, rank.host, rank.heard = peer, hello.pid, hello.host, time.monotonic()
        peer.on_message = partial(self._on_message, rank)
        if hello.past is None:
            self._job.log.emit("worker", rank=rank.number, pid=rank.pid, host=rank.host)

    def _on_message(self, rank: Rank, peer: Peer, message: Message) -> None:
        job, referee = self._job, self._referee
        if rank.worker is not peer:
            return  # Nothing that a fenced worker says counts.
        rank.heard = time.monotonic()
        match message:
            case protocol.Heartbeat():
                rank.beat(message, rank.heard)
            case protocol.Vote():
                job.vote(rank, message)
            case protocol.Post() if message.generation == job.generation:
                self._deliver(rank, message)
            case protocol.Broken(generation, reason):
                referee.broken(rank, generation, reason)
            case protocol.Probed(generation):
                referee.probed(rank, generation, passed=True)
            case protocol.Working(generation, samples) if generation == job.generation:
                rank.samples = range(*samples)
            case protocol.AskStands(generation, out_of_memory, is_lending):
                if out_of_memory and job.stands(generation):
                    referee.out_of_memory(rank, is_lending)
                peer.send(protocol.Stands(job.stands(generation)))
            case protocol.AskDevice():
                self._bind(rank, peer, message)
            case protocol.Join():
                self._join(rank, peer, message)
            case protocol.AskOwnGroup():
                job.record.own_group = True
                first = job.ranks[: job.settings.parallel.world] if job.record.settings else job.ranks
                if not job.generation and (gone := [other.number for other in first if other.status == "empty"]):
                    return job.end("error", f"ranks {gone} were gone before the script made its own process group")
                peer.send(protocol.OwnGroup(late=job.generation > 0))
            case protocol.FaultFired(index, step):
                self._fire(rank, peer, index, step)
            case Written():
                job.checkpoints.report(rank.number, message)
            case protocol.Drain(number):
                job.drain(job.ranks[number])
            case protocol.DrainRefused(numbers, reason):
                for number in numbers:
                    job.refuse_drain(job.ranks[number], reason)
            case protocol.Warn(text):
                job.log.emit("warning", message=text)
            case protocol.PowerChanged():
                job.log.emit("power", rank=rank.number, step=job.step + 1, **asdict(message))
            case protocol.Corrupted(number, step, what):
                referee.corrupted(number, step, what)
            case protocol.Unfit(cause, failure):
                referee.evict(rank, cause, Failure[failure])
            case protocol.Failed():
                referee.failed(rank, message)
            case protocol.Done():
                referee.returned(rank)

    def _deliver(self, sender: Rank, post: protocol.Post) -> None:
        job, data = self._job, encode(protocol.Mail(post.key, post.value))
        for rank in map(job.ranks.__getitem__, post.ranks):
            cut = (sender.cut or rank.cut) and rank is not sender and job.purpose != "save"
            if rank.worker is not None and not cut:
                rank.worker.send_encoded(data)

    def _join(self, rank: Rank, peer: Peer, request: protocol.Join) -> None:
        job = self._job
        try:
            if request.by_invitation and request.settings["parallel"].get("max_dp"):
                raise InputError("parallel.max_dp: a plug-in's job cannot grow, since its script knows its size")
            self._configure(request.settings)
            self._check_sizes(rank, request.sizes or {})
        except InputError as error:
            return self._referee.failed(rank, protocol.Failed("refused", str(error)))
        job.record.by_invitation, limits = request.by_invitation, job.settings.resilience
        peer.send(protocol.Joining(job.faults.of_worker(rank.number), limits.heartbeat_seconds, bool(limits.etcd)))
        job.ready(rank)

    def _check_sizes(self, rank: Rank, sizes: protocol.Json) -> None:
        record = self._job.record
        if record.sizes is None:
            record.sizes = sizes
        for name, value in sizes.items():
            if value != (known := record.sizes.get(name)):
                raise InputError(f"{name} is {value} on rank {rank.number}, {known} on others; give all ranks the same")

    def _bind(self, rank: Rank, peer: Peer, request: protocol.AskDevice) -> None:
        try:
            gpu = self._job.devices.bind(rank.number, request.local_rank, request.visible)
        except NoGpuError as error:
            return self._referee.evict(rank, str(error), Failure.UNFIT)
        rank.gpu, rank.visible = gpu, request.visible
        rank.tell_agent()
        if gpu is not None:
            self._job.log.emit("gpu", rank=rank.number, host=rank.host, uuid=gpu)
        peer.send(protocol.Device(gpu))

    def _fire(self, rank: Rank, peer: Peer, index: int, step: int) -> None:
        fault = self._job.faults.fire(index, step)
        peer.send(protocol.Answer())
        if fault is not None and fault.action == "kill_coordinator":
            self._job.faults.die()
        elif fault is not None and fault.action == "cut":
            rank.cut = True
            self._job.regroup_soon(f"rank {rank.number} has lost its connections (injected)")
