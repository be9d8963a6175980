"""A script that torchrun or `deepspeed` starts becomes an agent, since they end all their workers when one dies."""

import os
import sys

import torch.distributed as dist

from nonuniform.coordinator.client import Client
from nonuniform.launcher.cluster import started_by_deepspeed


def relaunch_if_unsupervised() -> None:
    """Replace this process by `nonuniform run`, which starts the script afresh as its one worker."""
    if Client.exists() or not ("TORCHELASTIC_RUN_ID" in os.environ or started_by_deepspeed()):
        return
    if dist.is_initialized():
        dist.barrier()  # A peer may still need this process for a collective of the start-up.
    spec = sys.modules["__main__"].__spec__
    script = sys.argv if spec is None else ["-m", spec.name, *sys.argv[1:]]
    sys.stdout.flush()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[1:])
    os.execv(sys.executable, [sys.executable, "-m", "moe.cli", "run", "--nproc", "1", *script])
