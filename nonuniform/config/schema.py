"""The config sections that every job has, whichever training loop drives it."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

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
from nonuniform.partition.layout import Layout

Action = Literal["kill", "hang", "stall", "slow", "drain", "rejoin"]
Phase = Literal["forward", "dispatch", "backward", "sync", "commit", "migration", "recovery", "checkpoint"]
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


def parse(section: type[S], values: Any) -> S:
    """Validate `values`, or raise an `InputError` with a line for each key at fault."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(_describe(problem) for problem in error.errors())) from None


def _describe(problem: Any) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return f"unknown key {f'{key}.{cause.args[0]}'[1:]}: {cause.args[1]}"
    if isinstance(cause, ValueError):
        return str(cause)
    got = "" if problem["type"] == "missing" else f", not {problem['input']!r:.80}"
    return f"{key[1:] or 'config'}: {problem['msg']}{got}"


class Parallel(Section):
    dp: PositiveInt = 1
    tp: PositiveInt = 1
    ep: PositiveInt | None = None
    failure_domain: Literal["auto", "replica", "host"] = "auto"
    shard_optimizer: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    bucket_mb: PositiveFloat = 16

    @property
    def world(self) -> int:
        return self.dp * self.tp

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.world > MAX_RANKS:
            raise ValueError(f"parallel.dp x parallel.tp is {self.world}; the limit is {MAX_RANKS} ranks")
        if self.ep is not None and (self.ep % self.tp or self.world % self.ep):
            raise ValueError(
                f"parallel.ep is {self.ep}; it must be a multiple of tp ({self.tp}) that divides dp x tp ({self.world})"
            )
        if self.backend == "nccl" and self.device == "cpu":
            raise ValueError("parallel.backend is nccl, which needs GPUs, but parallel.device is cpu; set one to auto")
        return self

    def layout(self, hosts: int = 1) -> Layout:
        by_host = self.failure_domain == "host" or (self.failure_domain == "auto" and hosts > 1)
        return Layout.build(self.dp, self.tp, self.ep, hosts if by_host else None)


class Migration(Section):
    overlap: bool = True
    rebalance_every: NonNegativeInt = 50
    budget_mb: PositiveFloat = 1024
    """Most megabytes that one rank receives behind one step. Recovery ignores it."""


class Resilience(Section):
    heartbeat_seconds: float = Field(default=10, ge=0.1)
    progress_seconds: PositiveFloat | None = None
    """How long peers wait for a live rank that makes no progress. Default: from heartbeats and step times."""
    startup_seconds: PositiveFloat = 600
    storage_seconds: PositiveFloat = 1800
    """How long peers wait for a rank that is reading or writing a checkpoint."""
    abort_seconds: float = Field(default=30, gt=0, le=86_400)
    """How long a rank may take to abort its communicators before it exits."""
    max_restarts: NonNegativeInt = 0
    memory_limit_gb: PositiveFloat | None = None
    straggler_steps: NonNegativeInt = 10
    """Steps for which a rank must be slow before it gets less work; 0 turns that off."""
    drain_below_speed: float = Field(default=0.15, ge=0, lt=1)
    store: str | None = None

    @model_validator(mode="after")
    def _store_is_an_address(self) -> Self:
        found = re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", self.store or "")
        if self.store is not None and not (found and 0 < int(found[1]) < 1 << 16):
            raise ValueError(f"resilience.store must be HOST:PORT, as `nonuniform store` prints it, not {self.store!r}")
        return self


class Power(Section):
    """Power boost for the survivors of a damaged domain. Powers are multiples of a GPU's usual limit."""

    boost: bool = False
    dry_run: bool = False
    max_power: float = Field(default=1.3, ge=1, le=2)
    domain_budget: float = Field(default=1.0, ge=1, le=2)
    """What a whole domain may draw. At 1, survivors get only the power of the GPUs that are out."""
    speed_exponent: float = Field(default=0.58, ge=0.05, le=1)
    """Speed goes as power to this. A B200 peaks at 2,250 TFLOP/s with 1,000 W and 2,500 with 1,200 W."""
    measure_steps: int = Field(default=10, ge=1, le=10_000)


class Checkpointing(Section):
    every: NonNegativeInt = 500
    keep: PositiveInt = 2


class Fault(Section):
    step: PositiveInt
    rank: NonNegativeInt
    action: Action
    phase: Phase = "forward"
    factor: float = Field(default=2, ge=1, le=1000)

    def __str__(self) -> str:
        where = "" if self.action == "rejoin" else f" in {self.phase}"
        return f"{self.action} of rank {self.rank}{where} from step {self.step}"


class RandomFaults(Section):
    """A seeded schedule. Time is counted in steps, so that a run can be repeated."""

    mean_steps_between: float = Field(ge=1)
    repair_steps: PositiveInt | None = None
    """None leaves a lost rank lost."""
    until_step: int = Field(gt=0, le=10_000_000)
    seed: NonNegativeInt = 0
    actions: dict[Literal["kill", "hang", "stall", "slow", "drain"], PositiveFloat] = Field(
        default={"kill": 1}, min_length=1
    )
    phases: list[Phase] = Field(default=["forward", "dispatch", "backward", "sync", "commit"], min_length=1)
    most_at_once: PositiveInt = 1

    def schedule(self, world: int) -> list[Fault]:
        random = np.random.default_rng(self.seed)
        actions, weights = list(self.actions), np.array(list(self.actions.values()))
        faults: list[Fault] = []
        well_from = np.zeros(world)
        step = 1
        while (step := step + int(random.geometric(1 / self.mean_steps_between))) <= self.until_step:
            well = np.flatnonzero(well_from < step)
            if world - len(well) >= min(self.most_at_once, world - 1):
                continue
            rank, action = (int(random.choice(well)), actions[random.choice(len(actions), p=weights / weights.sum())])
            faults.append(
                Fault(step=step, rank=rank, action=action, phase=self.phases[random.integers(len(self.phases))])
            )
            well_from[rank] = repaired = step + (self.repair_steps or self.until_step)
            if repaired <= self.until_step:
                faults.append(
                    Fault(step=repaired, rank=rank, action="slow" if action == "slow" else "rejoin", factor=1)
                )
        return faults


class Settings(Section):
    """How a job is laid out, watched, saved and disturbed."""

    parallel: Parallel = Parallel()
    migration: Migration = Migration()
    resilience: Resilience = Resilience()
    checkpoint: Checkpointing = Checkpointing()
    power: Power = Power()
    faults: list[Fault] | None = None
    random_faults: RandomFaults | None = None
    output: Path | None = None

    @model_validator(mode="after")
    def _faults_hit_ranks(self) -> Self:
        for index, fault in enumerate(self.faults or ()):
            if fault.rank >= self.parallel.world:
                raise ValueError(
                    f"faults[{index}].rank is {fault.rank}, but the job's ranks are 0 to {self.parallel.world - 1}"
                )
        return self

    def all_faults(self) -> list[Fault]:
        drawn = [] if self.random_faults is None else self.random_faults.schedule(self.parallel.world)
        return [*(self.faults or ()), *drawn]

    def shared(self) -> dict[str, Any]:
        """These sections alone, as JSON that means the same in any process."""
        include: dict[str, Any] = dict.fromkeys(Settings.model_fields, True) | {"parallel": set(Parallel.model_fields)}
        output = None if self.output is None else str(self.output.expanduser().resolve())
        return self.model_dump(mode="json", include=include) | {"output": output}
