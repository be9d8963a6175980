"""Warnings for a config that is followed, yet whose steps may not be those that its user expects."""

import warnings

from moe.integrations.megatron.options import balance_losses, has_experts
from moe.integrations.megatron.versions import SHRINKS_SEQUENCE_LOSS, TransformerConfig
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Warn

_SEQUENCE_LOSS = (
    "with calculate_per_token_loss, Megatron-Core 0.16 divides seq_aux_loss by the samples of a micro-batch. A job "
    "does not, nor does 0.21; to continue a stock run of 0.16, divide moe_aux_loss_coeff by that number"
)


def warn_of_routing(config: TransformerConfig, per_token_loss: bool) -> None:
    if not any(has_experts(config, layer) for layer in range(config.num_layers)):
        return
    if causes := _layout_dependent(config):
        _warn_once(
            f"{' and '.join(causes)} will depend on the layout: a failure, a drain or a slow rank changes which "
            "samples share a micro-batch, and the steps then differ from an unbroken run's. A micro-batch of one "
            "sample avoids that"
        )
    if SHRINKS_SEQUENCE_LOSS and per_token_loss and balance_losses(config).get("seq_aux_loss"):
        _warn_once(_SEQUENCE_LOSS)


def _layout_dependent(config: TransformerConfig) -> list[str]:
    causes = []
    if balance_losses(config).get("aux_loss"):
        causes.append("the balance loss of moe_router_load_balancing_type='aux_loss'")
    if config.moe_expert_capacity_factor is not None:
        causes.append("the tokens that moe_expert_capacity_factor drops")
    return causes


def _warn_once(message: str) -> None:
    """Every worker builds the model, so in a job only the first one of rank 0 tells the log."""
    if not Client.exists():
        warnings.warn(message, stacklevel=5)
    elif (client := Client.current()).rank == 0 and client.incarnation == 1:
        client.send(Warn(message))
