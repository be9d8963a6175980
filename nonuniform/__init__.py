"""Training that keeps going when ranks fail: the shared core. See docs/step-api.md."""

from typing import TYPE_CHECKING

from nonuniform.lazy import lazy_exports

if TYPE_CHECKING:
    from nonuniform.comm.tokens import MicroBatch, TokenSlice
    from nonuniform.config.schema import Settings
    from nonuniform.errors import InputError, Interrupted, JobError
    from nonuniform.partition.layout import Scope
    from nonuniform.runtime.job import Job
    from nonuniform.runtime.lending import Lending
    from nonuniform.runtime.pipeline import Pipeline
    from nonuniform.runtime.step import Step
    from nonuniform.runtime.step_planner import Batching
    from nonuniform.state.muon import Muon
    from nonuniform.state.optimizer import AdamW
    from nonuniform.state.seeded import SeededWeights
    from nonuniform.state.sharded import Init, Shard

__all__ = [
    "AdamW",
    "Batching",
    "Init",
    "InputError",
    "Interrupted",
    "Job",
    "JobError",
    "Lending",
    "MicroBatch",
    "Muon",
    "Pipeline",
    "Scope",
    "SeededWeights",
    "Settings",
    "Shard",
    "Step",
    "TokenSlice",
]

__getattr__ = lazy_exports(
    __name__,
    __all__,
    (
        "errors",
        "config.schema",
        "runtime.job",
        "comm.tokens",
        "state.optimizer",
        "state.sharded",
        "state.muon",
        "runtime.lending",
    ),
)
