"""Starting this host's share of a training run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

import yaml

from moe.data.tokenizer import HuggingFaceTokenizer
from moe.report.live import Logger
from moe.training.config import Config
from moe.training.setup import TOKENIZER_FOLDER, Setup
from nonuniform.checkpoint.branch import branching, state_digest
from nonuniform.checkpoint.format import DamagedCheckpointError, read_manifest
from nonuniform.coordinator.protocol import Launch
from nonuniform.coordinator.server import Outcome
from nonuniform.errors import InputError
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.metrics.events import Event

_HOSTS_WITH_LOGGERS = 4


def launch(
    setup: Setup,
    cluster: Cluster,
    on_event: Callable[[Event], None] | None = None,
    fork_server: ForkServer | None = None,
) -> Outcome:
    config = setup.config
    job = Launch(
        "moe.training.trainer:train_rank",
        setup.model_dump_json(),
        config.parallel.world,
        cluster.hosts,
        config.shared(),
        preload=["moe.training.trainer", setup.recipe.partition(":")[0]],
        summary=_summary(setup),
        inputs=setup.inputs(),
    )
    name = config.data.tokenizer or "bytes"
    tokenizer = HuggingFaceTokenizer(name) if name != "bytes" and cluster.index == 0 else None

    with ExitStack() as until_end:
        loggers = [until_end.enter_context(closing(logger)) for logger in _loggers(config, cluster)]
        commit_step_0 = None
        if setup.starts_from is not None and cluster.index == 0:
            commit_step_0 = until_end.enter_context(_branching(setup, setup.starts_from))

        def on_start() -> None:
            """Only once the coordinator has locked `output` for this job, and before this host's workers start."""
            if cluster.index == 0:
                text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
                (config.output / "config.yaml").write_text(text, encoding="utf-8")
                if tokenizer is not None:
                    tokenizer.save(config.output / TOKENIZER_FOLDER)
            if commit_step_0 is not None:
                commit_step_0()
            for logger in loggers:
                logger.start()

        return run_job(job, cluster, config.resilience.store, on_event, fork_server, on_start)


def _summary(setup: Setup) -> dict[str, Any]:
    config, stage = setup.config, setup.stage
    summary = {"dp": config.parallel.dp, "tp": config.parallel.tp, "steps": config.train.steps}
    summary |= {"pp": config.parallel.pp} if config.parallel.pp > 1 else {}
    return summary | ({"init_from": str(stage.checkpoint), "earlier_steps": stage.earlier_steps} if stage else {})


def _branching(setup: Setup, source: Path) -> AbstractContextManager[Callable[[], None]]:
    try:
        manifest = read_manifest(source)
    except DamagedCheckpointError as error:
        raise InputError(f"train.init_from: {error}; if its run has moved on, start again") from None
    if setup.stage is None or state_digest(manifest) != setup.stage.digest:
        raise InputError(f"train.init_from: {source} has just been replaced; start again")
    return branching(source, manifest, setup.config.output, {"setup": setup.model_dump(mode="json")})


def _loggers(config: Config, cluster: Cluster) -> list[Logger]:
    """Where a job can outlive its first host, the next few hosts have loggers that wait to take over."""
    outlives_host = config.resilience.etcd is not None or config.resilience.store is not None
    if cluster.index >= (_HOSTS_WITH_LOGGERS if outlives_host else 1):
        return []
    loggers = [Logger("tensorboard", config.output, {})] if config.logging.tensorboard else []
    if (wandb := config.logging.wandb) is not None:
        defaults = {"name": config.output.name, "config": config.model_dump(mode="json")}
        loggers.append(Logger("wandb", config.output, defaults | wandb.model_dump(exclude_defaults=True)))
    return loggers
