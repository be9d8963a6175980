"""The config of `nonuniform train`. See docs/config.md."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moe.architecture import Architecture, ExpertParallel, Recompute, Routing
from moe.data.files import describe
from moe.integrations.huggingface.upcycle import Upcycle
from moe.integrations.megatron.section import Megatron
from moe.integrations.transformer_engine import ExpertBackend
from nonuniform.config.schema import Section, Settings

Beta = Annotated[float, Field(ge=0, lt=1)]
IdType = Literal["uint16", "uint32"]


class Model(Architecture):
    pretrained: str | None = None
    """A Hugging Face folder or name to start from. Other keys change it, or are refused if its weights do not
    fit them. See docs/checkpoints.md."""
    upcycle: Upcycle | None = None
    """Turns a dense `pretrained` model into a MoE with the same first loss. See docs/checkpoints.md."""
    expert_backend: ExpertBackend = "torch"
    """The implementation of the experts' matrix products. See docs/megatron.md."""

    def _is_complete(self) -> bool:
        return self.pretrained is None

    @model_validator(mode="after")
    def _has_a_model_to_upcycle(self) -> Self:
        if self.upcycle is not None and self.pretrained is None:
            raise ValueError("model.upcycle needs a dense model in model.pretrained; set that, or unset model.upcycle")
        return self


class DataSource(Section):
    path: str | list[str]
    """Its files, as for `data.path`."""
    weight: PositiveFloat
    """Its share of the samples, relative to the other weights."""
    name: str | None = None
    """Its name in the log. Null means its path."""
    dtype: IdType | None = None
    """Replaces `data.dtype` for this source."""
    text_key: str | None = None
    """Replaces `data.text_key` for this source."""

    @property
    def label(self) -> str:
        return self.name or describe(self.path)


class Data(Section):
    path: str | list[str] | None = None
    """A file, a folder, a glob, or a list of those. Null means CPython's help text (about 465 KB), which differs
    between Python releases."""
    sources: list[DataSource] | None = Field(default=None, min_length=1, max_length=256)
    """Instead of `path`, a weighted mixture of up to 256 sources, each with the keys below."""
    dtype: IdType | None = None
    """The type of the ids in token files without a header, such as nanoGPT's."""
    tokenizer: str | None = None
    """`bytes` (256 ids), or a Hugging Face tokenizer: a folder, a Hub name or a `tokenizer.json`. Null means the one
    that a resumed run had, else that of `model.pretrained` if it has one, else `bytes`."""
    text_key: str = "text"
    """The field of each JSON line or Parquet row that holds the document."""
    cache: str | None = None
    """Where tokenized text is kept. Null means `$XDG_CACHE_HOME/nonuniform`, or else `~/.cache/nonuniform`."""
    seq_len: int = Field(default=128, gt=0, le=1 << 24)
    """The tokens in a sequence."""
    shuffle: bool = True
    """Draws a new order for each epoch. If false, the data is read from the start."""

    @model_validator(mode="after")
    def _sources_are_clear(self) -> Self:
        if self.sources is not None and self.path is not None:
            raise ValueError("data.path and data.sources are both set; make the path a source, or set one to null")
        labels = [source.label for source in self.sources or ()]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"data.sources has two sources named {label}; give each a `name` of its own")
        return self


class Train(Section):
    steps: PositiveInt = 100
    """The step at which training ends. Raise it to continue a finished run."""
    global_batch: int = Field(default=16, gt=0, le=1 << 24)
    """The sequences in a step, over all replicas. It need not be divisible by `parallel.dp`."""
    elastic_batch: bool = False
    """Lets a damaged job take fewer sequences in a step. Sequences that do not fit move to the next step."""
    micro_batch: PositiveInt = 4
    """The most sequences that one replica takes in one forward and backward pass."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The learning rate after warm-up. The cosine starts at `lr` and would reach its floor one step after the last."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises linearly to `lr`."""
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    """The floor of the cosine, as a share of `lr`."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's decay rates for the first and second moments."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's weight decay. Norms and biases are not decayed."""
    grad_clip: NonNegativeFloat | None = 1.0
    """The limit on the global gradient norm; 0 or null turns clipping off."""
    dtype: Literal["auto", "float32", "bfloat16", "float64"] = "auto"
    """The type of the weights and activations. `auto` is the checkpoint's type in a resumed run, and otherwise
    `bfloat16` on GPUs from Ampere on and `float32` elsewhere. `bfloat16` keeps float32 master weights, gradients and
    moments. `float64` is for checks."""
    nonfinite: Literal["stop", "skip"] = "stop"
    """What follows if a step's loss or gradient is not finite, also when it is redone: the job saves and stops, or
    leaves out that batch. See docs/wrong-numbers.md."""
    seed: int = 0
    """The seed of the initial weights, the order of the data and the router's noise."""
    recompute: Recompute = False
    """Recomputes each layer's activations in backward instead of keeping them. `attention` or `mlp` (which includes
    the MoE layers) does so for that part alone."""


class Validation(Section):
    every: NonNegativeInt = 0
    """The steps between validations, with one more at the end; 0 turns validation off."""
    path: str | list[str] | None = None
    """The validation data, in any format that `data.path` takes."""
    fraction: float = Field(default=0.01, gt=0, lt=1)
    """Without a `path`, this share of the data is held out from its end, or from the end of each source."""
    samples: PositiveInt = 64
    """The most sequences in one validation."""


class Profile(Section):
    first_step: PositiveInt | None = None
    """The first step to trace. Null turns tracing off."""
    steps: PositiveInt = 2
    """The number of steps to trace."""
    ranks: list[NonNegativeInt] = Field(default_factory=lambda: [0])
    """The ranks that write a trace."""


class Layout(ExpertParallel):
    dp: PositiveInt = 2
    tp: PositiveInt = 4


class Config(Settings):
    model: Model = Model()
    """The model's sizes and options, under the names of Qwen3-MoE in `transformers`."""
    router: Routing = Routing()
    """The router's losses, bias and noise."""
    megatron: Megatron | None = None
    """Options that only `scripts/train_megatron_moe.py` takes, under Megatron's names. See docs/megatron.md."""
    data: Data = Data()
    """The training data. See docs/data.md."""
    train: Train = Train()
    """The batch, the optimizer and its schedule."""
    validation: Validation = Validation()
    """The loss on data that is not trained on."""
    profile: Profile = Profile()
    """A `torch.profiler` trace, written to `OUTPUT/traces/rank-N.json`."""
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
        if self.train.elastic_batch and self.parallel.max_dp is not None:
            raise ValueError("train.elastic_batch cannot be combined with parallel.max_dp; unset one of them")
        return self
