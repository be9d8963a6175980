"""All that the workers of a training run are told, and that its checkpoints keep."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from moe.data import TokenFile
from moe.data.files import describe
from moe.data.mixture import Mixture
from moe.integrations.huggingface.folder import Pretrained
from moe.integrations.megatron.section import Megatron
from moe.training.config import Config
from nonuniform.checkpoint.format import Manifest
from nonuniform.errors import InputError

NATIVE = "moe.training.recipe:native"
MEGATRON = "moe.integrations.megatron.recipe:build"
TOKENIZER_FOLDER = "tokenizer"
RULES = 2


class Stage(BaseModel):
    """Where a run with `train.init_from` began."""

    given: Path
    """`train.init_from`, as an absolute path."""
    checkpoint: Path
    """The checkpoint that it stood for then."""
    digest: str
    """Of that checkpoint's tensors."""
    earlier_steps: int
    """The steps that their optimizer state had taken, in all earlier stages."""
    order: str
    """Stands for the samples that the stage before drew."""
    stop_tokens: tuple[int, ...] = ()
    """Those that ended the earlier stages' completions and turns."""


class Setup(BaseModel):
    """It travels to the workers as JSON, and into each checkpoint."""

    config: Config
    """With the model's sizes filled in."""
    tokens: TokenFile | Mixture
    validation: TokenFile | Mixture | None
    pretrained: Pretrained | None
    expert_copies: int
    recipe: str
    """The function that builds the model, as `module:name`."""
    end_token: int | None = None
    """The end-of-text token of a Hugging Face tokenizer."""
    rules: int = 1
    """Those under which the run began, which it keeps. Under 1, a tokenizer is its tokenizer.json alone, a
    pretrained model's sizes replace all of the config's, and a data file need not be what its name says."""
    stage: Stage | None = None
    starts_from: Path | None = Field(default=None, exclude=True)
    """For a stage that has saved no step yet: the checkpoint that the launcher makes its step 0."""

    @property
    def earlier_steps(self) -> int:
        return 0 if self.stage is None else self.stage.earlier_steps

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """Those at which the model has been trained to stop, in this run or an earlier stage."""
        return tuple(sorted({*self.tokens.stop_tokens, *(self.stage.stop_tokens if self.stage else ())}))

    @classmethod
    def saved_in(cls, folder: Path, manifest: Manifest) -> "Setup":
        if "setup" not in manifest.metadata:
            raise InputError(f"{folder} was written by another program, not by `nonuniform train`")
        try:
            return cls.model_validate_json(json.dumps(manifest.metadata["setup"]))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"cannot read the run's settings in {folder} ({'.'.join(map(str, problem['loc']))}: {problem['msg']}); "
                "upgrade nonuniform if a newer release wrote it, or else remove it to use the checkpoint before"
            ) from None

    def inputs(self) -> list[tuple[str, str]]:
        """What all hosts of a job must share, since each reads its own files: a name for messages, and a digest."""
        config = self.config
        values = self.identity() | {"validation.path": self.validation and self.validation.digest}
        files = {"data.path": config.data.path, "validation.path": config.validation.path}
        return [
            (
                f"{key} ({describe(files[key])})" if files.get(key) else key,
                hashlib.sha256(str(value).encode()).hexdigest()[:16],
            )
            for key, value in values.items()
        ]

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint, by config key."""
        config = self.config
        sizes = config.model.resolved(config.data.seq_len)
        return {f"model.{key}": value for key, value in sizes.items()} | {
            **{f"megatron.{key}": value for key, value in config.megatron or Megatron()},
            "the training script": self.recipe,
            "model.pretrained": self.pretrained and self.pretrained.digest,
            "data.path": None if config.data.sources else self.tokens.digest,
            "data.sources": self.tokens.digest if config.data.sources else None,
            "data.seq_len": config.data.seq_len,
            "data.packing": config.data.packing,
            "data.shuffle": config.data.shuffle,
            "train.optimizer": config.train.optimizer,
            "router.aux_loss_scope": config.router.aux_loss_scope,
            "train.seed": config.train.seed,
            "train.global_batch": config.train.global_batch,
            "train.init_from": self.stage and self.stage.digest,
        }
