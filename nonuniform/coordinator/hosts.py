"""The coordinator's dealings with agents: their ranks, the spares, and the record that they keep for a successor."""

import time

from nonuniform.coordinator import protocol
from nonuniform.coordinator.listener import Peer
from nonuniform.coordinator.membership import Membership
from nonuniform.coordinator.referee import Referee
from nonuniform.errors import InputError
from nonuniform.message import Message, encode


class Hosts:
    def __init__(self, job: Membership, referee: Referee) -> None:
        self._job, self._referee = job, referee
        self.heard: dict[Peer, float] = {}
        """When each agent was last heard."""
        self.spares: list[Peer] = []
        self._shared, self._versions = b"", 0

    def admit(self, agent: Peer, hello: protocol.AgentHello, run: str) -> None:
        """Give an agent its ranks, and start those that are due. One that returns gets those that nobody has taken."""
        job = self._job
        if strange := [number for number in hello.ranks if not 0 <= number < len(job.ranks)]:
            raise InputError(f"the job has no ranks {strange}")
        ranks = [job.ranks[number] for number in hello.ranks]
        if hello.run is None and (taken := [rank.number for rank in ranks if rank.status not in ("empty", "wanted")]):
            raise InputError(f"ranks {taken} are already running")
        known = {slot.rank: slot for slot in hello.slots}
        if hello.run is not None:
            newest = {number: slot.incarnation for number, slot in known.items()}
            ranks = [r for r in ranks if r.agent in (None, agent) or r.incarnation <= newest.get(r.number, 0)]
        if hello.ranks and not ranks:
            return agent.send(protocol.End("stopped", "another host has taken over its ranks"))
        self.heard[agent] = time.monotonic()
        agent.on_message = self._on_message
        agent.send(protocol.Welcome(run))
        agent.send(self._remember())
        if not ranks:
            self.spares.append(agent)
            job.log.emit("spare", spares=len(self.spares))
        if hello.hosting:
            job.record.hosting = hello.ranks
        for rank in ranks:
            rank.agent = agent
            if rank.number in known:
                rank.restarts = max(rank.restarts, known[rank.number].restarts)
            if hello.run is None:
                job.repair(rank)
            elif rank.status == "wanted":
                job.start(rank)
        self.plan_growth(hello.launch)
        for exited in hello.exits:
            self._on_message(agent, exited)

    def plan_growth(self, launch: protocol.Launch) -> None:
        """A job on one host grows on that host."""
        for rank in self._job.ranks[launch.world :] if launch.hosts == 1 else ():
            rank.agent = rank.agent or self._job.ranks[0].agent

    def lose(self, agent: Peer) -> None:
        job = self._job
        del self.heard[agent]
        if agent in self.spares:
            self.spares.remove(agent)
        ranks = [rank for rank in job.ranks if rank.agent is agent]
        if started := [rank.number for rank in ranks if rank.incarnation]:
            job.record.orphans = [*job.record.orphans, started]
        for rank in ranks:
            rank.agent = None
            if rank.status == "starting" and rank.worker is None:
                self._referee.evict(rank, "its host was lost")

    def tick(self, now: float) -> None:
        job, record = self._job, self._job.record
        limit = 2 * job.settings.resilience.heartbeat_seconds
        for agent in [agent for agent, heard in self.heard.items() if now - heard > limit]:
            agent.close()
        orphans = ([number for number in host if job.ranks[number].agent is None] for host in record.orphans)
        record.orphans = list(filter(None, orphans))
        for host in record.orphans if not (record.stopping or record.finishing or record.ending) else ():
            if self.spares and all(job.ranks[number].status in ("empty", "wanted") for number in host):
                spare = self.spares.pop(0)
                job.log.emit("spare", spares=len(self.spares), ranks=host)
                for number in host:
                    job.ranks[number].agent = spare
                    job.repair(job.ranks[number])
        self.share_record()

    def share_record(self) -> None:
        """Send the job's record to all agents, if it has changed."""
        if (current := encode(protocol.Remember((0, 0), self._job.current_record()))) != self._shared:
            self._shared, data = current, encode(self._remember())
            for agent in self.heard:
                agent.send_encoded(data)

    def forgive(self, seconds: float) -> None:
        self.heard = {agent: heard + seconds for agent, heard in self.heard.items()}

    def _remember(self) -> protocol.Remember:
        self._versions += 1
        return protocol.Remember((self._job.epoch, self._versions), self._job.current_record())

    def _on_message(self, agent: Peer, message: Message) -> None:
        job = self._job
        self.heard[agent] = time.monotonic()
        match message:
            case protocol.HostLeaving():
                for rank in [rank for rank in job.ranks if rank.agent is agent]:
                    job.drain(rank)
            case protocol.Exited(number, incarnation, code):
                rank = job.ranks[number]
                if rank.incarnation == incarnation and rank.status not in ("empty", "wanted"):
                    self._referee.exited(rank, code)
