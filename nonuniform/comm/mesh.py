"""The process groups of one rank in one generation."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from nonuniform.comm.backend import Backend
from nonuniform.comm.communicator import Communicator, Generation
from nonuniform.comm.group import Group
from nonuniform.comm.reuse import CatchUp, Kept, agree
from nonuniform.errors import Interrupted
from nonuniform.metrics.timers import Meter
from nonuniform.partition.layout import PARTS, Ints, Layout, Scope
from nonuniform.partition.topology import Topology

_WATCH_SECONDS = 0.1
_CATCH_UP_SECONDS, _CATCH_UP_SECONDS_A_RANK = 1.0, 1e-4
"""How long an abort may be put off for a TP group to catch up. Its messages queue with those of all other ranks."""
_IDLE_SECONDS = 0.005


class _Wanted(NamedTuple):
    """A group to connect. Those with the same purpose and ranks have the same name, and share a communicator."""

    name: str
    ranks: list[int]
    span: Ints
    """Its ranks in a healthy job."""
    for_tokens: bool


class Mesh:
    """The training thread connects and uses the groups. A thread of the mesh's own watches them, and aborts them.

    No rank aborts before the coordinator has ended the generation. So while it stands there, no result is junk.
    """

    world: Group
    tp: Group
    """The live ranks of this rank's TP group."""
    ep: Group
    """Those of its EP group. These three carry what the step waits for: tokens and small messages."""
    token_groups: dict[Scope, Group]
    """For each scope that shares tokens: `tp`, `ep`, and the narrower groups of `parallel.degrees`."""
    dp: dict[Scope, Group]
    """For each scope, the DP group: the ranks in the same slot of each of the scope's groups."""
    fold: Group
    """It and `dp` carry gradients, behind backward."""
    migration: Group
    """It and `fold` have all ranks as members, but a fold or a move involves only its two ends."""
    pipeline: Group
    """All stages of this rank's team, if there are several. It carries the hidden states between them, pair by pair."""

    def __init__(
        self,
        layout: Layout,
        rank: int,
        generation: Generation,
        backend: Backend,
        meter: Meter,
        reach: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self.reach = reach
        """Call it as each phase of a step begins, so that faults can be injected."""
        self.layout, self.rank, self.meter, self.device = layout, rank, meter, backend.device
        self._generation, self._abort_seconds = generation, backend.abort_seconds
        self.chunk_bytes = backend.chunk_bytes
        self.members = generation.members
        """[world]: the live ranks."""
        self.counts: Counter[str] = Counter()
        """Of the communicators in which this rank is the first member: how many were `kept`, and how many `built`."""
        self.loan_exchanges: Counter[Scope] = Counter()
        """How many this rank's loans have launched in this attempt, between TP groups and between EP groups."""
        everyone, team = np.arange(layout.world), layout.replica // layout.team_size
        self._narrower = [scope for scope in layout.scopes if scope in PARTS]
        # Narrowest first: a wider group with the same ranks is the same group, and needs fewer connections.
        self._wanted = [
            self._want("tokens", layout.group(Scope.REPLICA, rank), for_tokens=True),
            self._want("tokens", layout.group(Scope.GROUP, rank), for_tokens=True),
            self._want("tokens", everyone),
            self._want("gradients", everyone),
            self._want("migration", everyone),
            self._want("stages", everyone[team == team[rank]] if layout.pp > 1 else everyone[[rank]]),
            *(self._want("gradients", layout.dp_group(scope, rank)) for scope in layout.scopes),
            *(self._want("tokens", layout.group(scope, rank), for_tokens=True) for scope in self._narrower),
        ]
        self._groups: dict[str, Group] = {}
        self._kept: dict[str, Kept] = {}
        self._catch_up = CatchUp()
        self._communicators = backend.open(generation)
        self._watcher = threading.Thread(target=self._watch, name="nonuniform.mesh", daemon=True)

    # Released programs know the groups by these names.
    replica = property(attrgetter("tp"))
    group = property(attrgetter("ep"))
    slots = property(attrgetter("dp"))
    topology = property(lambda self: Topology(self.layout))

    def connect(self, before: "Mesh | None" = None) -> None:
        """Connect the groups, with the communicators that the closed mesh `before` has kept where that is possible.

        The mesh must be closed afterwards, even if this raises `Interrupted`.
        """
        try:
            with self.meter.doing("communication"):
                inherited = self._inherit({} if before is None else before._kept)
        finally:
            self._watcher.start()
        groups = (self._connect(wanted, inherited) for wanted in self._wanted)
        self.tp, self.ep, self.world = islice(groups, 3)
        self.reach("recovery")
        self.fold, self.migration, self.pipeline = islice(groups, 3)
        self.dp = {scope: next(groups) for scope in self.layout.scopes}
        narrower = dict(zip(self._narrower, groups, strict=True))
        self.token_groups = {Scope.REPLICA: self.tp, Scope.GROUP: self.ep, **narrower}

    def probe(self, partner: int) -> None:
        """Instead of `connect`: exchange data with one rank. Raises `Interrupted` if that fails."""
        self._watcher.start()
        self._connect(self._want("probe", np.array([self.rank, partner])), {}).stack_bytes(b"probe")
        self.synchronize()

    @property
    def broken(self) -> bool:
        return self._generation.broken.is_set()

    def announce_work(self, step: int, samples: range) -> None:
        """Call it as a pass begins, so that a failure that comes with certain samples can be traced to them."""
        self.meter.ticks += 1
        self._generation.announce_work(step, samples)

    @contextmanager
    def using_pipeline(self) -> Iterator[None]:
        """Put all of a step's transfers between stages in this block.

        Its communicator is then kept only if every member has come to the block's end. An idle one is not enough: on
        NCCL a send can end before its receive is posted, and the next generation would get its data.
        """
        self.pipeline.in_doubt = True
        self.pipeline.check()
        yield
        self.pipeline.launches += 1
        self.pipeline.in_doubt = False

    def synchronize(self) -> None:
        """Wait until the device has ended all collectives. Raises `Interrupted` if this rank's abort ended any."""
        with self.meter.doing("communication"):
            self._communicators.synchronize()
        self._generation.check()

    @contextmanager
    def excusing_junk(self) -> Iterator[None]:
        """Turn an error into `Interrupted` if junk may have caused it. A real one comes back in the redo."""
        try:
            yield
        except Exception as error:
            if self.may_be_junk(error):
                raise Interrupted from None
            raise

    def may_be_junk(self, error: BaseException) -> bool:
        """Whether an abort, here or at a peer, may be the cause of `error`. If so, the generation is now broken."""
        return isinstance(error, Interrupted) or (isinstance(error, Exception) and self._generation.excuses(error))

    def results_are_real(self) -> bool:
        """Whether nothing that this rank has computed so far is junk. On NCCL that takes a wait and a question."""
        if self.broken or not self._communicators.leaves_junk:
            return not self.broken
        with self.meter.doing("communication"):
            torch.zeros((), device=self.device).item()  # Waits for the compute, but not for transfers behind it.
            return self._generation.stands()

    def close(self) -> None:
        """Wait until the coordinator has ended the generation, and its communicators are aborted or kept."""
        self._generation.fail(f"rank {self.rank} has closed its groups")
        with self.meter.doing("communication"):
            self._catch_up.make_up()
            self._watcher.join()

    def end_kept(self) -> None:
        """End the communicators that a closed mesh has kept, if no generation will follow on this rank."""
        if self._kept:
            self._kept = {}
            self._communicators.abort()

    def _watch(self) -> None:
        generation = self._generation
        complaint = f"its communicators were not aborted within {self._abort_seconds:g} s"
        deadline = threading.Timer(self._abort_seconds, generation.give_up, [complaint])
        deadline.daemon = True
        try:
            while not generation.over.wait(_WATCH_SECONDS):
                self.meter.device_waits = self._communicators.watch()
            self.meter.device_waits = False
            self._kept = self._keep_untouched()
            self._catch_up.decline()
            deadline.start()
            self._communicators.abort([kept.communicator for kept in self._kept.values()])
            deadline.cancel()
        except Exception as error:
            generation.give_up(f"its device failed: {error}")
        finally:
            self._catch_up.decline()

    def _keep_untouched(self) -> dict[str, Kept]:
        """The communicators that this rank could use in the next generation."""
        if (successor := self._generation.successor) is None:
            return {}
        kept = {}
        for name, wanted in self._untouched(successor).items():
            group = self._groups.get(name)
            if wanted is self._wanted[0]:
                seconds = _CATCH_UP_SECONDS + self.layout.world * _CATCH_UP_SECONDS_A_RANK
                idle = self._catch_up.arrange(group, wanted.ranks, self.rank, successor, seconds)
            else:
                idle = group is not None and group.is_idle(_IDLE_SECONDS)
            if idle and group is not None and group.communicator is not None:
                kept[name] = Kept(group.communicator, f"{self._generation.number}/{group.launches}")
        return kept

    def _untouched(self, generation: Generation) -> dict[str, _Wanted]:
        """The groups of several ranks that no rank left or joined as `generation` began."""
        if generation.changed is None:
            return {}
        first = {wanted.name: wanted for wanted in reversed(self._wanted)}
        in_order = (wanted for wanted in self._wanted if wanted is first[wanted.name] and len(wanted.ranks) > 1)
        return {wanted.name: wanted for wanted in in_order if not np.isin(generation.changed, wanted.span).any()}

    def _want(self, purpose: str, span: Ints, for_tokens: bool = False) -> _Wanted:
        ranks = np.sort(span[self._generation.members[span]])
        name = f"{purpose}/{hashlib.blake2b(ranks.tobytes(), digest_size=8).hexdigest()}"
        return _Wanted(name, ranks.tolist(), span, for_tokens)

    def _inherit(self, kept: Mapping[str, Kept]) -> dict[str, Communicator]:
        """Those of `kept` that all their members have kept. The others are ended."""
        agreed: dict[str, Communicator] = {}
        for each in kept.values():
            self._communicators.adopt(each.communicator)
        try:
            groups = {name: wanted.ranks for name, wanted in self._untouched(self._generation).items()}
            agreed = {name: kept[name].communicator for name in agree(self._generation, self.rank, groups, kept)}
            return agreed
        finally:
            if len(agreed) < len(kept):
                self._communicators.abort(list(agreed.values()))

    def _connect(self, wanted: _Wanted, inherited: Mapping[str, Communicator]) -> Group:
        name, ranks = wanted.name, wanted.ranks
        if name not in self._groups:
            communicator = inherited.get(name)
            if communicator is None and len(ranks) > 1:
                with self.meter.doing("communication"):
                    communicator = self._communicators.connect(name, ranks, ranks.index(self.rank), wanted.for_tokens)
            if communicator is not None and self.rank == ranks[0]:
                self.counts["kept" if name in inherited else "built"] += 1
            self._groups[name] = Group(name, ranks, self.rank, self.device, self._generation, communicator, self.meter)
        return self._groups[name]
