"""What the trainer trains. Another script can bring a recipe of its own."""

from typing import NamedTuple, NoReturn

import torch
from torch import nn

from moe.integrations.huggingface.weights import PretrainedWeights, UpcycledWeights
from moe.integrations.transformer_engine import expert_linear
from moe.layers.grouped import GroupedLinear, grouped_linear
from moe.models.decoder import LanguageModel
from moe.placement import ExpertPolicy
from moe.training.config import Config
from moe.training.setup import Setup
from nonuniform.errors import JobError
from nonuniform.state.model import Source
from nonuniform.state.seeded import SeededWeights


class Recipe(NamedTuple):
    model: nn.Module
    """Called with ids [samples, seq_len + 1] and the `MicroBatch`, it returns the loss of this rank's tokens.

    Those are `batch.tokens(seq_len).mine`, and the trainer applies any loss mask. Under `data.packing: documents` the
    model also gets `documents=`, for `MicroBatch.tokens`. With `parallel.pp` above 1 it needs a method `pipeline`,
    and gets `layers=` and `hidden=`, like `LanguageModel`."""
    initial: Source | None


class MissingStepZero:
    """Stands for the first weights of a stage, which are in its checkpoint of step 0 and must never be drawn."""

    def read(self, tensor: object, field: str, units: object) -> NoReturn:
        raise JobError("the ranks do not find the checkpoint of train.init_from in output; all hosts must share that")


def native(setup: Setup) -> Recipe:
    linear = expert_linear(setup.config.model.expert_backend)
    return Recipe(language_model(setup.config, setup.expert_copies, linear), first_weights(setup))


def first_weights(setup: Setup) -> Source:
    if setup.pretrained is None:
        return SeededWeights(setup.config.train.seed)
    if setup.config.model.upcycle is not None:
        return UpcycledWeights(setup.pretrained, setup.config.train.seed)
    return PretrainedWeights(setup.pretrained)


def language_model(config: Config, copies: int, linear: GroupedLinear = grouped_linear) -> LanguageModel:
    return LanguageModel(
        config.model,
        config.router,
        ExpertPolicy(copies, config.parallel.spare_experts),
        dtype=getattr(torch, config.train.dtype),
        seed=config.train.seed,
        recompute=config.train.recompute,
        expert_linear=linear,
    )
