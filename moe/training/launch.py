"""Starting this host's share of a training run."""

from collections.abc import Callable

import yaml

from moe.data.tokenizer import HuggingFaceTokenizer
from moe.training.setup import TOKENIZER_FOLDER, Setup
from nonuniform.coordinator.protocol import Launch
from nonuniform.coordinator.server import Outcome
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.metrics.events import Event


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
        summary={"dp": config.parallel.dp, "tp": config.parallel.tp, "steps": config.train.steps},
        inputs=setup.inputs(),
    )
    name = config.data.tokenizer or "bytes"
    tokenizer = HuggingFaceTokenizer(name) if name != "bytes" and cluster.index == 0 else None

    def keep_inputs() -> None:
        """Only once the coordinator has locked `output` for this job."""
        if cluster.index == 0:
            text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            (config.output / "config.yaml").write_text(text, encoding="utf-8")
            if tokenizer is not None:
                tokenizer.save(config.output / TOKENIZER_FOLDER)

    return run_job(job, cluster, config.resilience.store, on_event, fork_server, keep_inputs)
