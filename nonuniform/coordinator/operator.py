"""An operator's requests to a live job, found through its run folder, and the coordinator's answers."""

import time
from pathlib import Path
from typing import NamedTuple, TypeVar

from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Address, Connection
from nonuniform.coordinator.membership import Membership
from nonuniform.coordinator.run_folder import is_held, read_address, read_secret
from nonuniform.errors import InputError, JobError
from nonuniform.message import Message
from nonuniform.metrics.events import EVENTS

_TIMEOUT_SECONDS, _RETRY_SECONDS = 10, 0.2
A = TypeVar("A", bound=protocol.Answer)


class LiveJob(NamedTuple):
    run_dir: Path
    address: Address
    run: str
    secret: str

    @classmethod
    def find(cls, run_dir: Path) -> "LiveJob":
        if not (run_dir / EVENTS).is_file():
            raise InputError(f"{run_dir} is not a run folder: it has no {EVENTS}; give a job's output")
        if (found := read_address(run_dir)) is None or (secret := read_secret(run_dir)) is None:
            raise NotRunningError(f"no job is running in {run_dir}")
        return cls(run_dir, *found, secret)

    def status(self) -> protocol.Json:
        return self._ask(protocol.AskStatus(self.run), protocol.Status).fields

    def drain(self, rank: int) -> None:
        self._ask(protocol.AskDrain(self.run, rank), protocol.Answer)

    def rejoin(self, rank: int) -> protocol.Launch | None:
        """Start a worker for `rank`. If its host is gone, returns what the caller must run as its agent."""
        return self._ask(protocol.AskRejoin(self.run, rank), protocol.Rejoining).launch

    def launch(self) -> protocol.Launch:
        """What the job's agents run."""
        if (launch := self._ask(protocol.AskLaunch(self.run), protocol.Rejoining).launch) is None:
            raise InputError("this job runs inside another program, and has no agents")
        return launch

    def _ask(self, request: Message, answer: type[A]) -> A:
        """While the job is between two coordinators, this waits for the next."""
        address, deadline = self.address, time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                return self._ask_at(address, request, answer)
            except NotRunningError:
                if not is_held(self.run_dir):
                    raise
            if time.monotonic() > deadline:
                raise JobError(
                    f"the job in {self.run_dir} lives, but has no coordinator now; if it uses etcd, check that"
                )
            time.sleep(_RETRY_SECONDS)
            address = (read_address(self.run_dir) or (address,))[0]

    def _ask_at(self, address: Address, request: Message, answer: type[A]) -> A:
        try:
            connection = Connection.to(address, self.secret, _TIMEOUT_SECONDS)
            with connection.socket:
                connection.send(request)
                while True:
                    for message in connection.read():
                        if isinstance(message, answer):
                            return message
                        if isinstance(message, protocol.End) and message.status == "refused":
                            raise InputError(message.message)
                        if isinstance(message, protocol.End):
                            raise ConnectionResetError
        except (ConnectionError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise NotRunningError(f"no job is running in {self.run_dir}") from None
        except OSError as error:
            raise JobError(f"the coordinator at {address[0]}:{address[1]} does not answer: {error}") from None


class NotRunningError(InputError):
    """The folder is a run's, but its job has ended."""


def answer_operator(job: Membership, launch: protocol.Launch | None, spares: int, request: Message) -> protocol.Answer:
    """Carry out an operator's request at the coordinator, or raise an `InputError` that says why not."""
    if isinstance(request, protocol.AskLaunch):
        return protocol.Rejoining(launch)
    if not isinstance(request, protocol.AskDrain | protocol.AskRejoin):
        return protocol.Status(_status(job) | {"spares": spares})
    growth = ", and parallel.max_dp lets a job grow" * isinstance(request, protocol.AskRejoin)
    if not 0 <= request.rank < len(job.ranks):
        raise InputError(f"there is no rank {request.rank}; the job's ranks are 0 to {len(job.ranks) - 1}{growth}")
    rank = job.ranks[request.rank]
    if isinstance(request, protocol.AskDrain):
        if rank.status == "empty":
            raise InputError(f"rank {rank.number} is not running")
        if [other for other in job.members.values() if not other.leaving] == [rank]:
            raise InputError(f"rank {rank.number} is the last; send the job SIGTERM to save and stop")
        job.drain(rank)
        return protocol.Answer()
    if rank.status not in ("empty", "wanted"):
        raise InputError(f"rank {rank.number} is running; drain it first")
    if rank.agent is None:
        return protocol.Rejoining(launch)
    job.repair(rank)
    return protocol.Rejoining(None)


def _status(job: Membership) -> protocol.Json:
    fields = ("status", "leaving", "pid", "host", "restarts", "activity", "refusal")
    return {
        "step": job.step,
        "generation": job.generation,
        "epoch": job.epoch,
        "checkpoint": job.checkpoints.newest,
        "ranks": [{"rank": rank.number} | {field: getattr(rank, field) for field in fields} for rank in job.ranks],
        "layout": job.journal.layout,
        "last_step": job.journal.last_step,
    }
