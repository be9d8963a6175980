"""The settings that concern experts, in a run of a family that has none."""

from moe.training.config import Config
from nonuniform.errors import InputError

_PLACEMENT = {"ep", "expert_copies", "spare_experts"}


def check_dense_run(config: Config) -> None:
    """Refuses what would change a MoE's training. A value of 0 asks for nothing, so it is accepted."""
    if not config.model.family.dense:
        return
    keys = [f"router.{key}" for key, value in config.router.model_dump(exclude_defaults=True).items() if value]
    keys += ["model.expert_backend"] if config.model.expert_backend != "torch" else []
    if keys:
        raise InputError(f"a {config.model.model_type} model has no experts; leave out {', '.join(keys)}")


def placement_warnings(config: Config) -> list[str]:
    """The placement of experts never changes a result, so one `parallel` section may serve both kinds of model."""
    given = config.parallel.model_dump(include=_PLACEMENT, exclude_defaults=True)
    if not config.model.family.dense or not given:
        return []
    keys = ", ".join(f"parallel.{key}" for key in given)
    return [f"a {config.model.model_type} model has no experts to place by {keys}"]
