"""What our model takes from Megatron-Core, with all that differs between its releases (0.16 and 0.21 are tested)."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist

from nonuniform.errors import InputError

try:
    with warnings.catch_warnings(action="ignore"):  # Of Apex and of kernels that these layers do not use.
        from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.package_info import MAJOR, MINOR
        from megatron.core.process_groups_config import ProcessGroupCollection
        from megatron.core.transformer import ModuleSpec, TransformerConfig
        from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping
        from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
        from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
except (ImportError, RuntimeError, OSError) as error:
    raise InputError(
        f"cannot import Megatron-Core ({error}); pip install '.[megatron]'. From 0.21 it also needs triton, "
        "and a transformer-engine package without its CUDA core must be uninstalled"
    ) from error

__all__ = [
    "SHRINKS_SEQUENCE_LOSS",
    "GPTModel",
    "ModuleSpec",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "apply_router_token_dropping",
    "get_bias_dropout_add",
    "layer_spec_makers",
    "lone_groups",
    "quietly",
]

SHRINKS_SEQUENCE_LOSS = (MAJOR, MINOR) < (0, 21)
"""Whether, with `calculate_per_token_loss`, `seq_aux_loss` may be weighted by one sample's tokens, not a pass's."""

_BESIDE_THE_POINT = (
    "Unknown MLP type",  # 0.16, of any MLP but its own, to which it then passes no process groups.
    "GPTModel IS DEPRECATED",  # 0.21, once for each rank.
)


def layer_spec_makers(config: TransformerConfig) -> list[Callable[..., ModuleSpec]]:
    """Megatron's functions that make a layer's spec and can work in this process."""
    local = partial(gpt_layer_specs.get_gpt_layer_local_spec, normalization=config.normalization)
    if "transformer_engine.pytorch" not in sys.modules:  # Whoever has made a spec with it has imported it.
        return [local]
    return [local, gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec]


def lone_groups() -> ProcessGroupCollection:
    """Groups of this process alone, with no backend: Megatron must not communicate, since it cannot be interrupted.

    0.16 would take None. 0.21 refuses that once the caller has initialised torch.distributed.
    """
    alone = dist.ProcessGroup(0, 1)  # type: ignore[call-arg,arg-type]
    return ProcessGroupCollection(tp=alone, cp=alone, pp=alone, embd=None)


@contextmanager
def quietly() -> Iterator[None]:
    """Drop the log lines that building our model provokes and that its user can do nothing about."""
    loggers = [logging.getLogger(built.__module__) for built in (GPTModel, TransformerLayer)]

    def matters(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_BESIDE_THE_POINT)

    for logger in loggers:
        logger.addFilter(matters)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(matters)
