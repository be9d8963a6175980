"""The peak memory that `nonuniform plan` gives, against the heap of real jobs."""

import numpy as np

from benchmarks.bench import MIXTRAL, Bench, faults
from moe.training.config import Config
from moe.training.prepare import planned_config
from moe.training.preview import preview
from nonuniform.config.loader import load_config

DENSE = ["model.mlp_only_layers=[0, 1, 2, 3]", "model.intermediate_size=4096", "model.vocab_size=8192"]
PIPELINE = ["parallel={dp: 2, pp: 2, tp: 2}", "train.micro_batch=2"]
LAYOUTS = {
    "dp 2 x tp 2": ["parallel={dp: 2, tp: 2}"],
    "sharded optimizer, dp 4": ["parallel={dp: 4, tp: 1, shard_optimizer: true}", "train.micro_batch=2"],
    "dp 2 x pp 2 x tp 2": PIPELINE,
    "the same, dense": [*PIPELINE, *DENSE],
    "the same, interleaved": [*PIPELINE, "parallel.interleave=2"],
    "the same, rank 3 lost": PIPELINE,
    "pp 4, recomputed": ["parallel={dp: 1, pp: 4, tp: 1}", "train.micro_batch=2", "train.recompute=true"],
    "FSDP, dp 8": ["parallel={dp: 8, tp: 1, fsdp: true}"],
    "FSDP, dp 4 x tp 2, dense": ["parallel={dp: 4, tp: 2, fsdp: true}", "train.micro_batch=2", *DENSE],
    "tp 4 with degrees 2, 4 and 1, dense": ["parallel={dp: 1, tp: 4, degrees: {attention: 2, vocabulary: 1}}", *DENSE],
}


def peaks(bench: Bench) -> None:
    """each rank's measured peak over the one that `nonuniform plan` gives"""
    for name, layout in LAYOUTS.items():
        options = [*MIXTRAL, *layout, "parallel.device=cpu", "train.steps=4", "migration.rebalance_every=0"]
        options += ["resilience.straggler_steps=0", "resilience.heartbeat_seconds=60"]
        failed = [3] * ("lost" in name)
        planned = preview(planned_config(load_config(Config, None, options)), 1, failed, None).peaks
        kills = faults(*((1, rank, "kill") for rank in failed))
        run = bench.train(*options, bench.random_tokens, kills, recipe="weighed_tensors")
        measured = {rank: max(run.probes[step][rank]["heap"] for step in (2, 3)) for rank in run.probes[3]}
        ratios = np.array([heap / planned[rank] for rank, heap in measured.items()])
        fullest = max(measured, key=measured.__getitem__)
        print(
            f"  {name}: {ratios.min():.2f} to {ratios.max():.2f}; the fullest rank has "
            f"{measured[fullest] / 1e6:.0f} MB for {planned[fullest] / 1e6:.0f}",
            flush=True,
        )
