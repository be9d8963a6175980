"""A study's layout as the trainer's config has it."""

import json
from typing import Any

from moe.architecture import Architecture
from moe.training.config import Layout
from moe.training.plan_limits import bounded_effort
from nonuniform.config.schema import parse
from nonuniform.simulator.ranking import Peak
from nonuniform.simulator.study import Study


def trainer_keys(study: Study) -> dict[str, dict[str, Any]]:
    """By section: the keys with which `nonuniform train` runs the study's layout."""
    layout, dp, micro_batch = study.parallel, study.dp, study.train.micro_batch
    tp, ep, degrees = layout.tp, layout.width, layout.degrees.model_dump()
    if layout.pp > 1 and ep > tp:
        # The trainer numbers its ranks replica by replica, so only a TP group keeps a stage's ranks together.
        degrees = {part: degree or tp for part, degree in degrees.items()}
        dp, micro_batch, tp = dp * tp // ep, micro_batch * ep // tp, ep
    parallel = {"dp": dp, "pp": layout.pp, "tp": tp, "ep": ep, "degrees": degrees}
    parallel |= layout.model_dump(include={"interleave", "shard_optimizer", "fsdp", "state_copies"})
    return {"parallel": parallel, "train": {"micro_batch": micro_batch, "recompute": study.train.recompute}}


def overrides(study: Study) -> list[str]:
    """`trainer_keys` as words of a command line, which need no quoting. They replace any earlier layout."""
    keys = trainer_keys(study)
    keys["parallel.degrees"] = keys["parallel"].pop("degrees")
    return [f"{name}.{key}={json.dumps(value)}" for name, section in keys.items() for key, value in section.items()]


def trainer_peak(study: Study, sizes: Architecture, gated: bool) -> Peak:
    """The trainer's memory for the model of `study`, in any layout."""
    from moe.training.footprint import footprint_of  # It loads torch, so bad input is told before.

    with bounded_effort():
        footprint = footprint_of(sizes, study.data.seq_len, study.train.dtype, gated)

    def peak(candidate: Study) -> float:
        keys = trainer_keys(candidate)
        parallel = parse(Layout, keys["parallel"] | {"spare_experts": candidate.parallel.spare_experts})
        return footprint.peak(parallel, global_batch=candidate.train.global_batch, **keys["train"])

    return peak
