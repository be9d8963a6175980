"""The config of `nonuniform train`. See docs/config.md."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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


class _ModelOfStage(Model):
    """Only the keys that the user set. The rest come from `train.init_from`."""

    @model_validator(mode="before")
    @classmethod
    def _family_defaults(cls, values: Any) -> Any:
        return values

    def _is_complete(self) -> bool:
        return False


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
    """The field of each JSON line or Parquet row that holds the document. A row without it has `messages`, or
    `prompt` and `completion`."""
    cache: str | None = None
    """Where tokenized text is kept. Null means `$XDG_CACHE_HOME/nonuniform`, or else `~/.cache/nonuniform`."""
    seq_len: int = Field(default=128, gt=0, le=1 << 24)
    """The tokens in a sequence."""
    packing: Literal["stream", "documents"] = "stream"
    """`stream` joins the documents and cuts them into sequences. With `documents`, attention and positions restart at
    each document, none that fits a sequence is cut, and the rest of a sequence is padding."""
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
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    """The learning rate after warm-up. `wsd` stays at `lr`, and falls linearly over the last `decay_steps`. A decay
    starts at `lr` and would reach its floor one step after the last."""
    decay_steps: PositiveInt | None = None
    """The steps over which `wsd` decays. Other schedules refuse it."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises linearly to `lr`."""
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    """The floor of the decay, as a share of `lr`."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` takes Muon for the hidden matrices and experts, and AdamW for the rest. See docs/optimizers.md."""
    muon_lr: NonNegativeFloat | None = None
    """The peak learning rate of Muon's matrices, on the same schedule. Null means `lr`."""
    muon_momentum: Beta = 0.95
    """The decay rate of Muon's momentum, which is Nesterov's."""
    muon_adjust_lr: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How a matrix's shape scales its rate, as `adjust_lr_fn` of `torch.optim.Muon`. The default suits AdamW's
    rates."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's decay rates for the first and second moments."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay, for either optimizer. Norms and biases are not decayed."""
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
    init_from: str | None = Field(default=None, min_length=1)
    """A checkpoint or run folder. This run starts at step 1 with its weights and optimizer state. See
    docs/stages.md."""

    @model_validator(mode="after")
    def _decay_fits(self) -> Self:
        if self.schedule == "wsd" and self.decay_steps is None:
            raise ValueError("train.schedule is wsd, so set train.decay_steps too: the last steps, in which it decays")
        if self.schedule != "wsd" and self.decay_steps is not None:
            raise ValueError(f"train.decay_steps is for train.schedule wsd, not {self.schedule}; set it to null")
        if self.decay_steps is not None and self.warmup_steps + self.decay_steps > self.steps:
            raise ValueError(
                f"train.warmup_steps ({self.warmup_steps}) and train.decay_steps ({self.decay_steps}) together exceed "
                f"train.steps ({self.steps}); lower one of them"
            )
        return self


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


class Wandb(Section):
    project: str = Field(pattern=r"^[^/\\#?%:]{1,128}$")
    """The project that the run belongs to."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes to `OUTPUT/wandb`, for `wandb sync`. Null means `$WANDB_MODE`, or else `online`."""
    entity: str | None = None
    """The user or team that has the project. Null means the account's default."""
    name: str | None = None
    """The run's name. Null means the name of the `output` folder."""
    group: str | None = None
    """A name that runs share, such as the stages of one model."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field(default_factory=list)
    """The run's tags."""


class Logging(Section):
    tensorboard: bool = False
    """Writes the metrics to `OUTPUT/tensorboard` while the job runs. It needs the `tensorboard` extra."""
    wandb: Wandb | None = None
    """Sends the metrics to Weights & Biases, with the keys below. It needs the `wandb` extra."""


class Layout(ExpertParallel):
    dp: PositiveInt = 2
    tp: PositiveInt = 4

    def copies(self, hosts: int = 1) -> int:
        """FSDP keeps all of the trainer's experts with their owners, so one rank that computes with each is enough."""
        return 1 if self.fsdp and self.expert_copies is None else super().copies(hosts)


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
    logging: Logging = Logging()
    """Live metrics, besides the terminal and the event log. See docs/metrics.md."""
    parallel: Layout = Layout()
    output: Path = Path("runs/example")

    @model_validator(mode="before")
    @classmethod
    def _stage_has_its_sizes(cls, values: Any) -> Any:
        """The `model` keys of a stage must fit the sizes of `train.init_from`, and not the defaults."""
        train = values.get("train") if isinstance(values, dict) else None
        if isinstance(train, dict) and train.get("init_from"):
            with suppress(ValueError):  # It is raised again, under the section's name.
                return values | {"model": _ModelOfStage.model_validate(values.get("model"))}
        return values

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if any(rank >= self.parallel.world for rank in self.profile.ranks):
            raise ValueError(
                f"profile.ranks is {self.profile.ranks}, but the job's ranks are 0 to {self.parallel.world - 1}"
            )
        if self.validation.path is not None and not self.validation.every:
            raise ValueError("validation.path is set, so set validation.every too: the steps between validations")
        for key in ("muon_lr", "muon_momentum", "muon_adjust_lr") if self.train.optimizer != "muon" else ():
            if getattr(self.train, key) != Train.model_fields[key].default:
                raise ValueError(f"train.{key} is set, but train.optimizer is not muon; set that, or remove the key")
        if self.train.elastic_batch and self.parallel.max_dp is not None:
            raise ValueError("train.elastic_batch cannot be combined with parallel.max_dp; unset one of them")
        return self
