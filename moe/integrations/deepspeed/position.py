"""Where a run has got to, besides its tensors: counters, learning rates, scheduler and place in the data."""

import contextlib
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from deepspeed import DeepSpeedEngine

from moe.integrations.deepspeed.optimizer import ClientOptimizer
from moe.integrations.deepspeed.wrapper import SCALER_STATE
from nonuniform.state.plain import from_plain, to_plain
from nonuniform.torch_private import set_last_rates

COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


def capture(engine: DeepSpeedEngine, rule: ClientOptimizer) -> dict[str, Any]:
    """As JSON, for `Job.extra`."""
    scheduler, loader = engine.lr_scheduler, engine.training_dataloader
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return {
        "counters": {name: getattr(engine, name) for name in COUNTERS},
        "updates": rule.updates,
        "missed": dict(rule.missed),
        "frozen": rule.frozen(),
        "groups": _groups(rule),
        "scaler": scaler and {name: getattr(scaler, name) for name in SCALER_STATE if hasattr(scaler, name)},
        "scheduler": _keepable(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None,
        "loader": None if loader is None else list(loader.position),
    }


def restore(engine: DeepSpeedEngine, rule: ClientOptimizer, position: Mapping[str, Any]) -> None:
    """Take over the parts that `position` has."""
    for name, value in position.get("counters", {}).items():
        setattr(engine, name, value)
    if "updates" in position:
        rule.updates, rule.missed = position["updates"], Counter(position.get("missed", {}))
    if "frozen" in position:
        rule.freeze(set(position["frozen"]))
    if getattr(scaler := getattr(engine.optimizer, "loss_scaler", None), "dynamic", False):
        vars(scaler).update(position.get("scaler") or {})
    if engine.lr_scheduler is not None and position.get("scheduler") is not None:
        engine.lr_scheduler.load_state_dict(_revived(position["scheduler"]))
    if len(saved := position.get("groups", ())) == len(groups := rule.optimizer.param_groups):
        for group, settings in zip(groups, saved, strict=True):
            group.update(_revived(settings))
        # DeepSpeed's schedulers leave these out of their state.
        set_last_rates(engine.lr_scheduler, [group["lr"] for group in groups])
    if engine.training_dataloader is not None and position.get("loader") is not None:
        engine.training_dataloader.seek(*position["loader"])


def fingerprints(position: Mapping[str, Any]) -> dict[str, int]:
    """What all ranks must agree on before a step, under the complaint to make if they do not."""
    complaints = {
        "groups": "have different learning rates; pass the scheduler to initialize, so that a newcomer gets its state",
        "frozen": "have frozen different weights; every rank must set requires_grad alike",
        "loader": "are at different places in the loader; every rank must take every batch",
    }
    return {text: zlib.crc32(json.dumps(position[part]).encode()) for part, text in complaints.items()}


def settings_of(position: Mapping[str, Any]) -> dict[str, Any]:
    """Before the first step: the settings that the script gave its optimizer and scheduler, by name."""
    groups = enumerate(position["groups"])
    named = {f"{key} of parameter group {index}": value for index, group in groups for key, value in group.items()}
    named["the list of frozen weights"] = position["frozen"]
    return named | {f"the scheduler's {key}": value for key, value in (position["scheduler"] or {}).items()}


def _groups(rule: ClientOptimizer) -> list[dict[str, Any]]:
    # The other keys say which parameters and kernels a group has, which is this launch's affair.
    own = ("params", "param_names", "name", "moe", "fused", "foreach", "capturable")
    return [_keepable({k: v for k, v in group.items() if k not in own}) for group in rule.optimizer.param_groups]


def _keepable(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without functions and the like, which every run of the script makes for itself."""
    kept = {}
    for key, value in state.items():
        with contextlib.suppress(TypeError):
            kept[key] = to_plain(value)
    return kept


def _revived(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: from_plain(value) for key, value in state.items()}
