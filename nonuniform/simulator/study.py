"""The config of `nonuniform simulate`. Keys that a training config has too mean the same here."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from nonuniform.config import schema
from nonuniform.config.schema import MAX_RANKS, Degrees, Power, Rate, Section
from nonuniform.partition.hardware import PRESETS, Hardware
from nonuniform.partition.layout import Scope
from nonuniform.simulator.curves import calibrate, read_sweep
from nonuniform.simulator.parts import Description

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Degree = Annotated[int, Field(gt=0, le=4096)]
Duration = Annotated[float, Field(ge=0, le=1e6)]
Share = Annotated[float, Field(ge=0, le=1)]

MAX_TP, MAX_EP, MAX_EXPERTS = 128, 256, 1024


class Data(Section):
    seq_len: Size


class Train(Section):
    global_batch: Size
    micro_batch: Size = 1
    dtype: Literal["bfloat16", "float32", "float64"] = "bfloat16"
    gradient_bytes: int = Field(default=4, ge=1, le=8)
    recompute: bool = False

    @property
    def value_bytes(self) -> int:
        return {"bfloat16": 2, "float32": 4, "float64": 8}[self.dtype]

    @property
    def state_bytes(self) -> int:
        """Per parameter: two moments, and master weights for bfloat16."""
        return {"bfloat16": 12, "float32": 8, "float64": 16}[self.dtype]


class Layout(Section):
    tp: int = Field(default=1, gt=0, le=MAX_TP)
    pp: Degree = 1
    ep: int | None = Field(default=None, gt=0, le=MAX_EP)
    interleave: Degree = 1
    """Runs of layers per pipeline stage. More of them shrink the bubble and add traffic."""
    shard_optimizer: bool = False
    fsdp: bool | Literal["gradients"] = False
    state_copies: int = Field(default=2, ge=1, le=2)
    degrees: Degrees = Degrees()
    lend_tokens: Literal["auto"] | bool = "auto"
    overlap: bool = False
    """Whether TP, EP and pipeline traffic hides behind compute. Gradient sync always may."""
    spare_experts: int = Field(default=1, ge=0, le=8)

    @property
    def width(self) -> int:
        """GPUs in one pipeline stage of an expert group."""
        return self.ep or self.tp

    @property
    def beyond_trainer(self) -> list[str]:
        """What `nonuniform train` lacks to run this layout."""
        return ["overlap"] if self.overlap else []

    def degree(self, part: Scope) -> int:
        """The ranks that hold one copy of a part."""
        return getattr(self.degrees, part.value) or self.tp


class Cluster(schema.Cluster):
    gpus: int = Field(gt=0, le=MAX_RANKS)
    calibration: Path | None = None
    """The output of `nonuniform fabric`. It replaces the preset's figures, and the other keys replace both."""
    memory_gb: Rate | None = None

    def resolve(self) -> Hardware:
        """The hardware, with `flops` as reached rather than at peak."""
        hardware = PRESETS[self.hardware or "h100"]
        if self.calibration is not None:
            hardware = calibrate(hardware, read_sweep(self.calibration))
        hardware = self._applied(hardware, at_peak=self.calibration is None)
        return replace(hardware, memory=self.memory_gb * 1e9) if self.memory_gb else hardware


class Failures(Section):
    """From a fixed `failed_fraction`, from a `trace`, or else from rates, which default to Llama 3's."""

    failed_fraction: Share | None = None
    trace: Path | None = None
    trace_nodes: int | None = Field(default=None, gt=0, le=MAX_RANKS)
    """How many nodes were watched. By default only those that appear, which overstates the rate."""
    node_gpus: Degree = 8
    per_gpu_day: float = Field(default=419 / 54 / 16384, ge=0, le=100)
    hardware_share: Share = 0.78
    hardware_repair_days: tuple[Duration, Duration] = (3, 5)
    software_repair_hours: Duration = 3
    gpus_per_failure: Degree = 1
    days: float | None = Field(default=None, ge=1e-3, le=3650)
    """By default 30, or the whole trace."""
    samples: int = Field(default=100, gt=0, le=10_000)
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.failed_fraction is not None and self.trace is not None:
            raise ValueError("failures.trace and failures.failed_fraction are both set; set one to null")
        if self.hardware_repair_days[0] > self.hardware_repair_days[1]:
            raise ValueError("failures.hardware_repair_days must be [shortest, longest]")
        if self.trace is not None and self.node_gpus % self.gpus_per_failure:
            raise ValueError(f"failures.gpus_per_failure must divide failures.node_gpus ({self.node_gpus})")
        return self


class Recovery(Section):
    """These are assumptions, not measurements: put in your cluster's."""

    restart_seconds: Duration = 300
    checkpoint_seconds: Duration = 600
    """Between checkpoints, which are taken to cost nothing."""
    regroup_seconds: Duration = 60
    spare_gpus: int | None = Field(default=None, ge=0, le=MAX_RANKS)
    """For the `spares` policy. By default just enough for the worst state simulated."""


class Setting(Section):
    """All of a study but its model."""

    data: Data
    train: Train
    cluster: Cluster
    parallel: Layout = Layout()
    failures: Failures = Failures()
    recovery: Recovery = Recovery()
    power: Power = Power()


class Study(Setting):
    model: Description

    @property
    def shape(self) -> tuple[int, int, int]:
        """Teams, pipeline stages, and replicas in a team. A team is the fewest GPUs that hold the model."""
        layout = self.parallel
        return self.cluster.gpus // (layout.width * layout.pp), layout.pp, layout.width // layout.tp

    @property
    def dp(self) -> int:
        return self.shape[0] * self.shape[2]

    @property
    def gpus(self) -> int:
        """Those that the layout uses."""
        return self.dp * self.parallel.tp * self.parallel.pp

    def with_layout(self, layout: Layout, **train: int | bool) -> "Study":
        return self.model_copy(update={"parallel": layout, "train": self.train.model_copy(update=train)})

    @model_validator(mode="after")
    def _layout_fits(self) -> Self:
        layout, layers = self.parallel, self.model.layers
        if self.model.experts.number > MAX_EXPERTS:
            raise ValueError(f"model.num_experts is {self.model.experts.number:,}; the limit is {MAX_EXPERTS:,}")
        if layout.width % layout.tp:
            raise ValueError(f"parallel.ep is {layout.ep}; it must be a multiple of tp ({layout.tp})")
        if layout.width != layout.tp and not self.model.moe_layers:
            raise ValueError("parallel.ep is set, but the model has no experts; set it to null")
        if layout.pp * layout.interleave > layers:
            raise ValueError(f"parallel.pp x parallel.interleave cannot exceed the model's {layers} layers")
        if layout.state_copies == 1 and not (layout.fsdp or layout.shard_optimizer):
            raise ValueError("parallel.state_copies is 1, which needs parallel.fsdp or parallel.shard_optimizer")
        for part, degree in layout.degrees:
            if degree is not None and layout.tp % degree:
                raise ValueError(f"parallel.degrees.{part} is {degree}; it must divide parallel.tp ({layout.tp})")
        if not self.dp:
            raise ValueError(f"cluster.gpus must be at least {layout.width * layout.pp}, for one replica")
        return self
