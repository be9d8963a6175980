"""Applies the failure policy to a job: it watches the deadlines, and decides what follows from each failure."""

import math
import time

from nonuniform.coordinator import policy
from nonuniform.coordinator.health import Rank, progress_deadline, silent, stuck
from nonuniform.coordinator.membership import Membership
from nonuniform.coordinator.policy import Failure
from nonuniform.coordinator.probe import LinkProbe
from nonuniform.coordinator.protocol import End, Failed, Kill

_BLAME_SECONDS = 0.3
"""A failed collective may point at live peers, so the report of the real death gets this long to arrive."""
_LEAST_PROBE_SECONDS = 3


class Referee:
    def __init__(self, job: Membership, supervised: bool = True) -> None:
        """A job that is not `supervised` runs in another program's process, which may pause as long as it likes."""
        self._job, self._supervised = job, supervised
        self._began = self._probing_since = time.monotonic()
        self._probe: LinkProbe | None = None

    def evict(self, rank: Rank, cause: str, failure: Failure = Failure.LOST) -> None:
        """Remove a failed rank, and start its replacement if it may have one."""
        job, record = self._job, self._job.record
        if rank.status == "empty":
            return
        job.log.emit("failure", rank=rank.number, step=job.step + 1, cause=cause)
        job.last_loss = f"rank {rank.number}: {cause}"
        if record.own_group and not job.generation:
            return job.end("error", f"{job.last_loss}, while the script's own process group was in use")
        if rank.status == "member":
            if failure in policy.MAY_FOLLOW_THE_WORK and job.has_regrouped and not self._is_newcomer(rank):
                job.trail.add(job.step + 1, job.generation, job.last_loss, rank.samples)
            job.regroup_soon(job.last_loss)
        rank.device_errors += failure in policy.OF_THE_DEVICE
        alive = rank.worker is not None and rank.closed is None
        job.vacate(rank, End("stuck" if failure is Failure.STUCK else "fenced", cause))
        if rank.agent is not None:
            rank.agent.send(Kill(rank.number, rank.incarnation, alive and failure in (Failure.STUCK, Failure.LOST)))
        if job.trail.is_conclusive():
            job.halt("error", job.trail.describe() or "")
        self._replace(rank)
        job.regroup_if_idle()

    def exited(self, rank: Rank, code: int) -> None:
        """A worker's process has ended, with an exit status or minus a signal."""
        if code < 0:
            self.evict(rank, policy.describe_signal(-code), Failure.KILLED)
        elif code > 0:
            self.failed(rank, Failed("error", f"rank {rank.number} exited with status {code}"))
        else:
            self.returned(rank)

    def returned(self, rank: Rank) -> None:
        """A worker's program has returned, or has left the job."""
        if rank.status != "member" and self._job.members and not self._job.record.finishing:
            return self.evict(rank, "its program ended before it had joined", Failure.UNFIT)
        self._job.finish(rank)

    def failed(self, rank: Rank, report: Failed) -> None:
        """A worker's program has raised an error."""
        job = self._job
        if self._is_newcomer(rank) and job.record.ending is None:
            return self.evict(rank, f"it could not start: {report.message}", Failure.UNFIT)
        hint = job.trail.describe()
        job.halt(report.status, report.message if hint is None else f"{report.message}\n{hint}")
        if not report.stays:
            job.regroup_soon()
            job.vacate(rank, End(report.status, report.message))
            job.regroup_if_idle()

    def corrupted(self, number: int | None, step: int, what: str) -> None:
        """Wrong numbers have been traced to the rank `number`, or to no one rank."""
        job = self._job
        job.log.emit("corruption", rank=number, step=step, what=what)
        if number is None or (rank := job.members.get(number)) is None:
            return
        rank.corruptions += 1
        if rank.corruptions < policy.MOST_CORRUPTIONS:
            return
        cause = f"it has produced wrong numbers again ({what})"
        replicas = {member // job.settings.parallel.replica_size for member in job.members}
        if len(job.members) == 1 or (len(replicas) == 1 and job.checkpoints.newest is None):
            job.halt("error", f"the job cannot go on without rank {number}, but {cause}")
        else:
            self.evict(rank, cause, Failure.HARDWARE)

    def out_of_memory(self, rank: Rank, is_lending: bool) -> None:
        """Park the rank's replica, if that has lost ranks and another can go on. Otherwise end any lending.

        Either ends the generation.
        """
        job, size = self._job, self._job.settings.parallel.replica_size
        replica = range(rank.number // size * size, (rank.number // size + 1) * size)
        working = {number for number, member in job.members.items() if not member.leaving} - set(job.record.parked)
        if rank.number in working and not working.issuperset(replica) and not working.issubset(replica):
            job.record.parked = [*job.record.parked, *replica]
            remedy = "its replica is parked until a rank returns to it"
        elif is_lending:
            job.record.plain_shares = True
            remedy = "the job has no loans, pooling or wider passes for now"
        else:
            return
        reason = f"rank {rank.number} has run out of memory for its larger share"
        job.log.emit("warning", message=f"{reason}, so {remedy}")
        job.regroup_soon(reason)

    def broken(self, rank: Rank, generation: int, reason: str) -> None:
        if self._job.purpose == "probe":
            return self.probed(rank, generation, passed=False)
        self._job.report_broken(generation, reason)

    def probed(self, rank: Rank, generation: int, passed: bool) -> None:
        if self._probe is not None and generation == self._job.generation:
            self._probe.report(rank.number, passed)

    def tick(self) -> None:
        """Apply the deadlines."""
        job, now, limits = self._job, time.monotonic(), self._job.settings.resilience
        for rank, cause in list(silent(job.ranks, limits, now)):
            self.evict(rank, cause)
        if not job.members and now - self._began > limits.startup_seconds:
            for rank in (rank for rank in job.ranks if rank.status == "wanted"):
                self.evict(rank, f"its host did not report within {limits.startup_seconds:g} s")
        if not job.is_regrouping:
            self._evict_the_stuck(now)
        if job.is_regrouping:
            job.tick(now)
        elif job.purpose == "probe":
            self._watch_probe(now)
        elif job.broken is not None and now - job.broken[0] > _BLAME_SECONDS:
            self._after_break(job.broken[1])

    def _replace(self, rank: Rank) -> None:
        job, record = self._job, self._job.record
        wanted = not (rank.leaving or record.stopping or record.finishing or record.ending)
        if not wanted or rank.restarts >= job.settings.resilience.max_restarts:
            return
        if rank.device_errors >= policy.MOST_DEVICE_ERRORS:
            job.log.emit("retired", rank=rank.number, step=job.step + 1, host=rank.host, uuid=rank.gpu)
            return
        rank.restarts += 1
        job.start(rank)

    def _is_newcomer(self, rank: Rank) -> bool:
        """Whether the job has got on without this worker, which has yet to do its share of a step."""
        members = self._job.members.values()
        if rank.status != "member":
            return bool(members)
        return not rank.has_worked and any(member.admitted < rank.admitted for member in members)

    def _evict_the_stuck(self, now: float) -> None:
        job, limits = self._job, self._job.settings.resilience
        deadline = progress_deadline(limits, max(job.step_seconds))
        for number in job.checkpoints.holding_up() & job.members.keys():
            rank = job.members[number]
            if rank.activity == "communication" and now - rank.progressed > deadline:
                message = f"rank {number} did not call job.save when others did; all ranks must call it"
                return job.halt("error", message)
        if not self._supervised:
            return
        culprits = stuck(job.members.values(), deadline, limits, now, self._leeway)
        if culprits == [] and job.purpose != "probe":
            job.report_broken(job.generation, f"all ranks waited for each other for {deadline:g} s")
        company = "while its peers waited" if len(culprits or ()) < len(job.members) else "and no rank made any"
        for rank in culprits or ():
            self.evict(
                rank, f"no progress in {rank.activity} for {now - rank.progressed:.0f} s {company}", Failure.STUCK
            )

    def _leeway(self, rank: Rank) -> float:
        """A script's own code may take long. It runs between steps, and under a plug-in also inside them."""
        record, limits = self._job.record, self._job.settings.resilience
        if record.ending:
            return 0
        if not rank.stepping:
            return limits.startup_seconds if record.stopping else math.inf
        return limits.startup_seconds if record.by_invitation and limits.progress_seconds is None else 0

    def _after_break(self, reason: str) -> None:
        """A generation has broken, and no rank was lost."""
        job = self._job
        job.breaks += 1
        if job.purpose == "save" and job.record.ending is not None:
            job.end(*job.record.ending)
        elif job.breaks >= policy.MOST_BREAKS:
            job.halt("error", f"the ranks are alive but cannot work together: {reason}")
        elif job.breaks % policy.BREAKS_BEFORE_PROBE == 0:
            self._probe = LinkProbe({number: rank.agent or rank.host for number, rank in job.members.items()})
            self._next_round(self._probe)
        else:
            job.regroup()

    def _watch_probe(self, now: float) -> None:
        job = self._job
        assert self._probe is not None
        if any(rank.behind for rank in job.members.values()):
            self._probing_since = now
        seconds = max(2 * job.settings.resilience.heartbeat_seconds, _LEAST_PROBE_SECONDS)
        if self._probe.has_all_reports or now - self._probing_since > seconds:
            self._next_round(self._probe)

    def _next_round(self, probe: LinkProbe) -> None:
        job, self._probing_since = self._job, time.monotonic()
        if pairs := probe.next_round():
            return job.regroup(pairs=pairs)
        members = list(job.members.values())
        faulty = [rank for rank in members if (rank.number in probe.faulty if probe.sound else self._is_newcomer(rank))]
        for rank in faulty:
            self.evict(rank, "its data links are down: it could not exchange data with its partners", Failure.UNFIT)
        if faulty:
            job.breaks = 0
        else:
            job.regroup()
