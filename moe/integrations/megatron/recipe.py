"""What `scripts/train_megatron_moe.py` gives the trainer. Workers fork from a process that has imported this."""

import contextlib
import importlib
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from moe.training.recipe import Recipe, first_weights
from moe.training.setup import Setup
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.state.model import Source
from nonuniform.state.sharded import ShardedTensor

# Importing Megatron starts the CUDA driver, which does not survive a fork: with GPUs, each worker imports it.
if not torch.cuda.device_count():
    with contextlib.suppress(InputError):  # A worker meets it again, and can report it.
        importlib.import_module("moe.integrations.megatron.run")


def build(setup: Setup) -> Recipe:
    from moe.integrations.megatron.run import TrainedModel
    from moe.integrations.megatron.weights import MegatronWeights

    config = setup.config
    model = TrainedModel(config, setup.expert_copies, config.model.expert_backend)
    if config.megatron is None or config.megatron.checkpoint is None:
        return Recipe(model, first_weights(setup))
    return Recipe(model, _OnDemand(partial(MegatronWeights, model.gpt, config.megatron.checkpoint)))


class _OnDemand:
    """A run that resumes, or a rank that rejoins, never opens the checkpoint, which may be gone by then."""

    def __init__(self, open_source: Callable[[], Source]) -> None:
        self._source = cache(open_source)

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        return self._source().read(tensor, field, units)
