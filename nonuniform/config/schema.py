"""The config sections that every job has, whichever training loop drives it."""

import bisect
import difflib
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from nonuniform.errors import InputError
from nonuniform.partition.hardware import PRESETS, Hardware, Preset
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet

Disturbance = Literal[
    "kill", "hang", "stall", "slow", "drain", "device_error", "nan", "corrupt", "cut", "kill_coordinator"
]
Rate = Annotated[float, Field(ge=1e-6, le=1e9)]
_EFFICIENCY = 0.6
Action = Literal[Disturbance, "rejoin"]
Phase = Literal["forward", "dispatch", "backward", "sync", "commit", "migration", "recovery", "checkpoint"]
MAX_SHARDING_RANKS = 1024
"""Of one stage with FSDP, whose plans have a table that grows with the square of this."""
MAX_RANKS = 1 << 20


class Section(BaseModel):
    """A strict part of a config: an unknown key is an error that names the nearest known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if values is None:
            return {}  # A heading with nothing under it.
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, 1, 0.5)
                mend = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {', '.join(cls.model_fields)}"
                raise UnknownKeyError(str(key), mend)
        return values


class UnknownKeyError(ValueError):
    pass


S = TypeVar("S", bound=Section)


_UNION_MEMBER = re.compile(r"bool|str|(list|literal)\[.*\]")
"""What pydantic adds to the place of a key that may have several types."""


def parse(section: type[S], values: Any) -> S:
    """Validate `values`, or raise an `InputError` with a line for each key at fault."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(map(_describe, _joined(error.errors())))) from None


def _joined(problems: list[Any]) -> list[Any]:
    """A key that may be a boolean or a word has a problem for each. One line then lists all its values."""
    flags = {problem["loc"][:-1] for problem in problems if problem["loc"][-1:] == ("bool",)}
    words = [each for each in problems if each["type"] == "literal_error" and each["loc"][:-1] in flags]
    for problem in words:
        expected = problem["ctx"]["expected"]
        problem["msg"] = f"Input should be true, false{',' if ' or ' in expected else ' or'} {expected}"
    covered = {(*problem["loc"][:-1], "bool") for problem in words}
    return [problem for problem in problems if problem["loc"] not in covered]


def _describe(problem: Any) -> str:
    parts = [part for part in problem["loc"] if not _UNION_MEMBER.fullmatch(str(part))]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return f"unknown key {f'{key}.{cause.args[0]}'[1:]}: {cause.args[1]}"
    if isinstance(cause, ValueError):
        return str(cause)
    got = "" if problem["type"] == "missing" else f", not {problem['input']!r:.80}"
    return f"{key[1:] or 'config'}: {problem['msg']}{got}"


class Degrees(Section):
    attention: PositiveInt | None = None
    """The ranks that share one copy of the heads. It divides `tp`, which is the default."""
    mlp: PositiveInt | None = None
    """The ranks that share one copy of a dense MLP or a shared expert. It divides `tp`, which is the default."""
    vocabulary: PositiveInt | None = None
    """The ranks that share one copy of the embedding and the output layer. It divides `tp`, which is the default."""

    def narrower_than(self, tp: int) -> tuple[tuple[Scope, int], ...]:
        """As in `Layout.degrees`."""
        return tuple((Scope(part), degree) for part, degree in self if degree not in (None, tp))


class Parallel(Section):
    dp: PositiveInt = 1
    """The number of replicas. Live recovery needs a second copy of each weight, so use 2 or more."""
    max_dp: PositiveInt | None = None
    """The replicas that a live job may grow to, with `nonuniform join`. Null means `dp`."""
    tp: PositiveInt = 1
    """The ranks in a TP group."""
    pp: PositiveInt = 1
    """The pipeline stages of a replica. Stage `s` of replica `d` starts as the `tp` ranks from `(d*pp + s)*tp`."""
    interleave: PositiveInt = 1
    """The chunks of layers in each stage. More of them shrink the pipeline's bubble, and add traffic."""
    ep: PositiveInt | None = None
    """The ranks in an EP group: a multiple of `tp` that divides `dp*tp`. Null means `tp`."""
    failure_domain: Literal["auto", "replica", "host"] = "auto"
    """The ranks that may fail together. `auto` is `replica` on one host and `host` on several."""
    shard_optimizer: bool = False
    """Keeps moments and master weights in two failure domains only, which saves memory from `dp: 3` up."""
    fsdp: bool | Literal["gradients"] = False
    """Shards weights, gradients and optimizer state, and fetches a layer for each use. With `gradients`, the ranks keep
    their weights through a step. With two `state_copies` it saves memory from `dp: 3` up. See docs/fsdp.md."""
    state_copies: int = Field(default=2, ge=1, le=2)
    """The owners of state that `fsdp` or `shard_optimizer` shards. 1 halves its memory, and makes a failure a
    rollback."""
    degrees: Degrees = Degrees()
    """A narrower TP degree for some parts of the model."""
    lend_tokens: Literal["auto"] | bool = "auto"
    """Whether a damaged or slow group shares its work out by tokens. `auto` does so where the cost model says that it
    pays."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the ranks compute. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    """The library for collectives. `auto` is NCCL if each rank has a GPU of its own. See docs/gpus.md."""
    bucket_mb: PositiveFloat = 16
    """The size of a gradient bucket, in megabytes. A gradient of at least half that size has one to itself."""

    @property
    def world(self) -> int:
        return self.dp * self.replica_size

    @property
    def replica_size(self) -> int:
        """The ranks of a replica, over all its stages."""
        return self.pp * self.tp

    @property
    def world_keys(self) -> str:
        """The keys that make up `world`, for messages."""
        return "parallel.dp x parallel.pp x parallel.tp" if self.pp > 1 else "parallel.dp x parallel.tp"

    @property
    def capacity(self) -> int:
        """The ranks that the job may grow to."""
        return (self.max_dp or self.dp) * self.replica_size

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.world > MAX_RANKS:
            raise ValueError(f"{self.world_keys} is {self.world}; the limit is {MAX_RANKS} ranks")
        stage, grown = self.world // self.pp, self.capacity // self.pp
        if self.ep is not None and (self.ep % self.tp or stage % self.ep):
            raise ValueError(
                f"parallel.ep is {self.ep}; it must be a multiple of tp ({self.tp}) that divides dp x tp ({stage})"
            )
        if self.interleave > 1 and self.pp == 1:
            raise ValueError(f"parallel.interleave is {self.interleave}, which needs parallel.pp above 1")
        if self.state_copies == 1 and not (self.fsdp or self.shard_optimizer):
            raise ValueError("parallel.state_copies is 1, which needs parallel.fsdp or parallel.shard_optimizer")
        if self.fsdp and grown > MAX_SHARDING_RANKS:
            key = "max_dp" if self.max_dp else "dp"
            raise ValueError(
                f"parallel.fsdp shards over at most {MAX_SHARDING_RANKS} ranks, and parallel.{key} x tp is {grown}; "
                "use more pipeline stages and fewer replicas"
            )
        for part, degree in self.degrees:
            if degree is not None and self.tp % degree:
                raise ValueError(f"parallel.degrees.{part} is {degree}; it must divide parallel.tp ({self.tp})")
        if not self.world <= self.capacity <= MAX_RANKS:
            raise ValueError(
                f"parallel.max_dp is {self.max_dp}; it must be from dp ({self.dp}) to {MAX_RANKS // self.replica_size}"
            )
        if self.ep is not None and grown % self.ep:
            raise ValueError(f"parallel.max_dp x tp is {grown}; it must be a multiple of ep ({self.ep})")
        if self.backend == "nccl" and self.device == "cpu":
            raise ValueError("parallel.backend is nccl, which needs GPUs, but parallel.device is cpu; set one to auto")
        return self

    def layout(self, hosts: int = 1) -> Layout:
        """That of the job at its start, on so many `hosts`."""
        by_host = self.failure_domain == "host" or (self.failure_domain == "auto" and hosts > 1)
        degrees = self.degrees.narrower_than(self.tp)
        return Layout.build(self.dp, self.tp, self.ep, hosts if by_host else None, self.pp, self.interleave, degrees)

    def grown(self, hosts: int = 1) -> Layout:
        """The layout at `max_dp`. The hosts that come later are like the first `hosts`."""
        return self.model_copy(update={"dp": self.max_dp or self.dp}).layout(self.most_hosts(hosts))

    def most_hosts(self, hosts: int) -> int:
        """The failure domains that `hosts` stand for at `max_dp`. One host stays one."""
        if hosts == 1 and self.failure_domain != "host":
            return 1
        if self.capacity * hosts % self.world:
            keys = "parallel.max_dp x pp x tp" if self.pp > 1 else "parallel.max_dp x tp"
            raise InputError(f"{keys} must be a multiple of the {self.world // hosts} ranks of a host")
        return self.capacity * hosts // self.world


class Migration(Section):
    overlap: bool = True
    """Moves units while steps run. If false, training waits until they have moved."""
    rebalance_every: NonNegativeInt = 50
    """The steps between two placements of the experts by load; 0 turns them off. See docs/expert-placement.md."""
    budget_mb: PositiveFloat = 1024
    """The most megabytes that one rank receives during one step. Recovery ignores it, but the buffers in flight stay
    within twice this, besides the weights that the step needs. For slow links, see docs/performance.md."""


class Resilience(Section):
    heartbeat_seconds: float = Field(default=10, ge=0.1)
    """The silence after which a worker is evicted. Heartbeats have their own thread, so a long step does not stop
    them."""
    progress_seconds: PositiveFloat | None = None
    """How long peers wait for a live rank that makes no progress. Null means 6 times `heartbeat_seconds` or 5 times the
    longest recent step, whichever is more."""
    startup_seconds: PositiveFloat = 600
    """The time for a host to report, for a worker to build its model, and for its first step, which may compile
    kernels. Peers wait this long for a rank that is stuck in its first step."""
    storage_seconds: PositiveFloat = 1800
    """How long peers wait for a rank that is reading or writing a checkpoint."""
    abort_seconds: float = Field(default=30, gt=0, le=86_400)
    """How long a worker may take to abort its communicators and finish its queued GPU work before it exits."""
    max_restarts: NonNegativeInt = 0
    """How many times each rank's worker is replaced automatically. A host that was cut off gets its replacements when
    it is back."""
    memory_limit_gb: PositiveFloat | None = None
    """The most gigabytes of weights, gradients and optimizer state on a rank; leave room for activations. A replica
    whose survivors would exceed it is parked until ranks return. Null means no limit."""
    straggler_steps: NonNegativeInt = 10
    """The steps for which a rank must be under 75% of its expected speed before it gets less work; 0 turns that off."""
    drain_below_speed: float = Field(default=0.15, ge=0, lt=1)
    """A rank below this share of its expected speed is drained, since it would delay each layer more than it helps."""
    verify_every: NonNegativeInt = 0
    """The steps between two checks for silent corruption; 0 turns them off. See docs/wrong-numbers.md."""
    etcd: str | None = None
    """The `HOST:PORT[,HOST:PORT]` of an etcd cluster, through which any host can take over the coordinator."""
    store: str | None = None
    """The `HOST:PORT` of a coordinator started with `nonuniform store`. If null, the first host runs the
    coordinator."""

    @model_validator(mode="after")
    def _addresses_are_valid(self) -> Self:
        if self.etcd is not None and not all(map(_is_address, self.etcd.split(","))):
            raise ValueError(f"resilience.etcd must be HOST:PORT, or several with commas between, not {self.etcd!r}")
        if self.store is not None and not _is_address(self.store):
            raise ValueError(f"resilience.store must be HOST:PORT, as `nonuniform store` prints it, not {self.store!r}")
        return self


def _is_address(text: str) -> bool:
    found = re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", text)
    return found is not None and 0 < int(found[1]) < 1 << 16


class Power(Section):
    """Power boost for the survivors of a damaged domain. Powers are multiples of a GPU's usual limit."""

    boost: bool = False
    """Turns power boost on."""
    dry_run: bool = False
    """Logs the limits that would be set, and changes no limit and no share of the batch."""
    max_power: float = Field(default=1.3, ge=1, le=2)
    """The highest limit for one GPU, as a multiple of the limit that it had. The device's own maximum also applies."""
    domain_budget: float = Field(default=1.0, ge=1, le=2)
    """The most that a failure domain may draw, as a multiple of the sum of its GPUs' usual limits. At 1, survivors get
    only the power of the GPUs that are out, whose idle draw is not counted."""
    speed_exponent: float = Field(default=0.58, ge=0.05, le=1)
    """Speed is assumed to be proportional to power raised to this exponent. The default's source is in
    docs/power.md."""
    measure_steps: int = Field(default=10, ge=1, le=10_000)
    """The steps over which the gain in speed is measured."""


class Cluster(Section):
    """The hardware as the planner of batch shares and loans takes it to be. Nothing is measured."""

    hardware: Preset | None = None
    """A preset of docs/cost-model.md. Null means `h100`, or `cpu` for a job on gloo."""
    domain: int | None = Field(default=None, gt=0, le=4096)
    """The GPUs that share the fast links. Null means the preset's, as for the keys below."""
    tflops: Rate | None = None
    """The peak rate of one GPU."""
    efficiency: float | None = Field(default=None, ge=1e-3, le=1)
    """The share of that peak which a layer's kernels reach. Null means 0.6."""
    inside_gb_per_second: Rate | None = None
    """The bandwidth of one GPU inside its domain, one way."""
    across_gb_per_second: Rate | None = None
    """The bandwidth of one GPU to other domains, one way. Lent tokens take this link."""
    block_overhead_ms: float | None = Field(default=None, ge=0, le=1e6)
    """What a pass through one attention, MLP or MoE block costs however small it is: Python and launches."""

    def figures(self, gloo: bool = False) -> Hardware:
        """The preset with these keys applied, and with `flops` as reached rather than at peak."""
        return self._applied(PRESETS[self.hardware or ("cpu" if gloo else "h100")], at_peak=True)

    def _applied(self, hardware: Hardware, at_peak: bool) -> Hardware:
        flops = self.tflops * 1e12 if self.tflops else hardware.flops
        given = {"inside": self.inside_gb_per_second, "across": self.across_gb_per_second}
        return replace(
            hardware,
            flops=flops * (self.efficiency or (_EFFICIENCY if at_peak or self.tflops else 1)),
            domain=self.domain or hardware.domain,
            links={
                key: link._replace(bandwidth=rate * 1e9) if (rate := given[key[0]]) else link
                for key, link in hardware.links.items()
            },
            block_overhead=hardware.block_overhead if self.block_overhead_ms is None else self.block_overhead_ms / 1e3,
        )


class Checkpointing(Section):
    every: NonNegativeInt = 500
    """The steps between checkpoints. One is always written at the end, and 0 writes only that one."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints are kept."""


class Fault(Section):
    step: PositiveInt
    """The first step in which the fault may fire."""
    rank: NonNegativeInt
    """The rank that it affects."""
    action: Action
    """What happens to the rank's worker."""
    phase: Phase = "forward"
    """The part of the step in which it fires. `rejoin` ignores this."""
    factor: float = Field(default=2, ge=1, le=1000)
    """For `slow`, how many times as long compute takes. A factor of 1 ends the slowdown."""

    def __str__(self) -> str:
        where = "" if self.action == "rejoin" else f" in {self.phase}"
        return f"{self.action} of rank {self.rank}{where} from step {self.step}"


class RandomFaults(Section):
    """A seeded schedule. Time is counted in steps, so that a run can be repeated."""

    mean_steps_between: float = Field(ge=1)
    """The mean number of steps between two faults."""
    repair_steps: PositiveInt | None = None
    """The steps after which a lost rank rejoins or a slow one recovers. If null, it never does."""
    until_step: int = Field(gt=0, le=10_000_000)
    """The last step that may have a fault or a repair. It may be up to 10,000 times `mean_steps_between`."""
    seed: NonNegativeInt = 0
    """The seed of the schedule."""
    actions: dict[Disturbance, PositiveFloat] = Field(default={"kill": 1}, min_length=1)
    """The actions to draw from, each with its relative weight."""
    phases: list[Phase] = Field(default=["forward", "dispatch", "backward", "sync", "commit"], min_length=1)
    """The phases to draw from, with equal weights."""
    most_at_once: PositiveInt = 1
    """The most ranks that are out or slow at the same time. One rank is always left unaffected."""

    def check_drawable(self) -> None:
        """Raise an `InputError` if the schedule is too long. Parsing does not, so that older checkpoints still open."""
        most = 10_000  # The coordinator draws them all before the first step, and keeps them.
        if self.until_step > most * self.mean_steps_between:
            raise InputError(
                f"random_faults.until_step is {self.until_step}, which is more than {most} times "
                f"random_faults.mean_steps_between ({self.mean_steps_between:g}); lower it to the run's last step, "
                "or make the faults rarer"
            )
        if not np.isfinite(sum(self.actions.values())):
            raise InputError("random_faults.actions has weights too large to add up; scale them down")

    def schedule(self, world: int) -> list[Fault]:
        self.check_drawable()
        random = np.random.default_rng(self.seed)
        actions, weights = list(self.actions), np.array(list(self.actions.values()))
        faults: list[Fault] = []
        # Only the ranks that are out or slow are listed, so that a draw costs no more in a larger job.
        unwell: list[int] = []
        repairs: deque[tuple[int, int]] = deque()
        step = 1
        while (step := step + int(random.geometric(1 / self.mean_steps_between))) <= self.until_step:
            while repairs and repairs[0][0] < step:
                unwell.remove(repairs.popleft()[1])
            if len(unwell) >= min(self.most_at_once, world - 1):
                continue
            nth_well = int(random.integers(world - len(unwell)))
            rank = nth_well + bisect.bisect(range(len(unwell)), nth_well, key=lambda index: unwell[index] - index)
            action = actions[random.choice(len(actions), p=weights / weights.sum())]
            faults.append(
                Fault(step=step, rank=rank, action=action, phase=self.phases[random.integers(len(self.phases))])
            )
            if action in ("nan", "corrupt", "kill_coordinator"):
                continue  # The rank stays.
            repaired = step + (self.repair_steps or self.until_step)
            bisect.insort(unwell, rank)
            repairs.append((repaired, rank))
            if repaired <= self.until_step:
                faults.append(
                    Fault(step=repaired, rank=rank, action="slow" if action == "slow" else "rejoin", factor=1)
                )
        return faults


class Settings(Section):
    """How a job is laid out, watched, saved and disturbed."""

    parallel: Parallel = Parallel()
    """How the ranks are arranged, and how they communicate."""
    migration: Migration = Migration()
    """How units move between ranks while the job trains."""
    resilience: Resilience = Resilience()
    """The deadlines and limits that decide when a worker is evicted or replaced. See docs/operations.md."""
    checkpoint: Checkpointing = Checkpointing()
    """When checkpoints are written. See docs/checkpoints.md."""
    power: Power = Power()
    """Higher power limits for the GPUs that survive a failure. See docs/power.md."""
    cluster: Cluster = Cluster()
    """The hardware's speeds, which decide whether lending pays. See docs/lending.md."""
    faults: list[Fault] | None = None
    """A list of faults to inject, each with the keys below. See docs/config.md."""
    random_faults: RandomFaults | None = None
    """A seeded schedule of faults to inject. It counts time in steps, so that a run can be repeated."""
    output: Path | None = None
    """The run folder, which holds the event log and the checkpoints."""

    @model_validator(mode="after")
    def _faults_hit_ranks(self) -> Self:
        for index, fault in enumerate(self.faults or ()):
            if fault.rank >= self.parallel.capacity:
                raise ValueError(
                    f"faults[{index}].rank is {fault.rank}, but the job's ranks are 0 to {self.parallel.capacity - 1}"
                )
        return self

    def planner(self, layout: Layout, sets: Sequence[UnitSet]) -> Planner:
        """That of a job with these settings, for a model's `sets`."""
        parallel, limit = self.parallel, self.resilience.memory_limit_gb
        return Planner(
            layout,
            sets,
            parallel.shard_optimizer,
            limit and limit * 1e9,
            fsdp=parallel.fsdp,
            state_copies=parallel.state_copies,
            share_heads=bool(parallel.lend_tokens),
        )

    def all_faults(self) -> list[Fault]:
        drawn = [] if self.random_faults is None else self.random_faults.schedule(self.parallel.world)
        return [*(self.faults or ()), *drawn]

    def shared(self) -> dict[str, Any]:
        """These sections alone, as JSON that means the same in any process."""
        include: dict[str, Any] = dict.fromkeys(Settings.model_fields, True) | {"parallel": set(Parallel.model_fields)}
        output = None if self.output is None else str(self.output.expanduser().resolve())
        return self.model_dump(mode="json", include=include) | {"output": output}
