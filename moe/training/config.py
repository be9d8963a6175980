"""The config of `nonuniform train`. See docs/config.md."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moe.architecture import Architecture, ExpertParallel, Routing
from moe.integrations.megatron.section import Megatron
from moe.integrations.transformer_engine import ExpertBackend
from nonuniform.config.schema import Section, Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class Model(Architecture):
    pretrained: str | None = None
    """A Hugging Face folder or name. Its sizes replace those given here."""
    expert_backend: ExpertBackend = "torch"


class Data(Section):
    path: str | None = None
    tokenizer: str = "bytes"
    text_key: str = "text"
    cache: str | None = None
    seq_len: int = Field(default=128, gt=0, le=1 << 24)
    shuffle: bool = True


class Train(Section):
    steps: PositiveInt = 100
    global_batch: int = Field(default=16, gt=0, le=1 << 24)
    elastic_batch: bool = False
    micro_batch: PositiveInt = 4
    lr: NonNegativeFloat = 3e-4
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    grad_clip: NonNegativeFloat | None = 1.0
    dtype: Literal["float32", "bfloat16", "float64"] = "float32"
    seed: int = 0
    recompute: bool = False


class Validation(Section):
    every: NonNegativeInt = 0
    path: str | None = None
    fraction: float = Field(default=0.01, gt=0, lt=1)
    """Without a `path`, this much of the end of the data is held out."""
    samples: PositiveInt = 64


class Profile(Section):
    first_step: PositiveInt | None = None
    steps: PositiveInt = 2
    ranks: list[NonNegativeInt] = Field(default_factory=lambda: [0])


class Layout(ExpertParallel):
    dp: PositiveInt = 2
    tp: PositiveInt = 4


class Config(Settings):
    model: Model = Model()
    router: Routing = Routing()
    megatron: Megatron | None = None
    data: Data = Data()
    train: Train = Train()
    validation: Validation = Validation()
    profile: Profile = Profile()
    parallel: Layout = Layout()
    output: Path = Path("runs/example")

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if any(rank >= self.parallel.world for rank in self.profile.ranks):
            raise ValueError(
                f"profile.ranks is {self.profile.ranks}, but the job's ranks are 0 to {self.parallel.world - 1}"
            )
        if self.validation.path is not None and not self.validation.every:
            raise ValueError("validation.path is set, so set validation.every too: the steps between validations")
        return self
