"""All that the workers of a training run are told, and that its checkpoints keep."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from moe.architecture import Architecture
from moe.data import TokenFile
from moe.integrations.huggingface.folder import Pretrained
from moe.integrations.megatron.section import Megatron
from moe.training.config import Config
from nonuniform.checkpoint.format import Manifest
from nonuniform.errors import InputError

NATIVE = "moe.training.recipe:native"
MEGATRON = "moe.integrations.megatron.recipe:build"


class Setup(BaseModel):
    """It travels to the workers as JSON, and into each checkpoint."""

    config: Config
    """With the model's sizes filled in."""
    tokens: TokenFile
    validation: TokenFile | None
    pretrained: Pretrained | None
    expert_copies: int
    recipe: str
    """The function that builds the model, as `module:name`."""

    @classmethod
    def saved_in(cls, folder: Path, manifest: Manifest) -> "Setup":
        if "setup" not in manifest.metadata:
            raise InputError(f"{folder} was written by another program, not by `nonuniform train`")
        return cls.model_validate_json(json.dumps(manifest.metadata["setup"]))

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint, by config key."""
        config = self.config
        sizes = {key: getattr(config.model, key) for key in Architecture.model_fields}
        sizes |= {"num_key_value_heads": config.model.kv_heads, "head_dim": config.model.head_size}
        return {f"model.{key}": value for key, value in sizes.items()} | {
            **{f"megatron.{key}": value for key, value in config.megatron or Megatron()},
            "the training script": self.recipe,
            "model.pretrained": self.pretrained and self.pretrained.digest,
            "data.path": self.tokens.digest,
            "data.seq_len": config.data.seq_len,
            "data.shuffle": config.data.shuffle,
            "train.seed": config.train.seed,
            "train.global_batch": config.train.global_batch,
        }
