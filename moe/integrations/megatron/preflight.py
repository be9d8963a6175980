"""The launcher's checks of a Megatron run. Megatron takes seconds to import, so that is left to last."""

from importlib.util import find_spec

from moe.integrations.megatron.limits import check_limits
from moe.training.config import Config
from nonuniform.errors import InputError


def check_megatron_run(config: Config, resuming: bool) -> None:
    if find_spec("megatron") is None or find_spec("megatron.core") is None:
        raise InputError("Megatron-Core is not installed; pip install '.[megatron]'")
    check_limits(config)
    if (section := config.megatron) is None:
        return

    from moe.integrations.megatron.run import model_for_weights
    from moe.integrations.megatron.weights import MegatronWeights

    built = model_for_weights(config)
    if section.checkpoint is not None and not resuming:
        MegatronWeights(built.gpt, section.checkpoint)
