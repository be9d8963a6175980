"""Running probed jobs, and summing up what they measured."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moe.training.config import Config
from moe.training.launch import launch
from moe.training.prepare import prepare
from nonuniform.config.loader import load_config
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.metrics.events import Event, read_events

ROOT = Path(__file__).parent.parent.parent
MIXTRAL = [
    "model={model_type: mixtral, hidden_size: 256, moe_intermediate_size: 512, num_hidden_layers: 4}",
    "model.num_attention_heads=8",
    "model.num_key_value_heads=4",
    "model.num_experts=16",
    "data.seq_len=256",
    "train={global_batch: 16, micro_batch: 8, schedule: constant}",
]
FINE_GRAINED = ["model.num_experts=64", "model.num_experts_per_tok=8", "model.moe_intermediate_size=64"]
ONE_GROUP = "parallel={dp: 2, tp: 1, ep: 2, expert_copies: 1}"


def faults(*each: tuple[int, int, str] | dict[str, Any]) -> str:
    """The override for faults given as (step, rank, action)."""
    return "faults=" + json.dumps(
        [f if isinstance(f, dict) else dict(zip(("step", "rank", "action"), f, strict=True)) for f in each]
    )


def spread(values: Sequence[float] | np.ndarray, form: str = ".3f") -> str:
    return f"{np.median(values):{form}} ({np.min(values):{form}} to {np.max(values):{form}})"


@dataclass(frozen=True)
class Measured:
    log: list[Event]
    probes: dict[int, dict[int, dict[str, Any]]]
    """By step and rank. See `probe.py`."""

    def events(self, kind: str) -> list[Event]:
        return [event for event in self.log if event["event"] == kind]

    def step_seconds(self, first: int = 3) -> np.ndarray:
        """Wall time from commit to commit."""
        return np.diff([event["time"] for event in self.events("step") if event["step"] >= first - 1])

    def series(self, figure: Callable[[dict[int, dict[str, Any]]], float], first: int = 3) -> np.ndarray:
        return np.array([figure(ranks) for step, ranks in sorted(self.probes.items()) if step >= first])


def critical_path(ranks: dict[int, dict[str, Any]]) -> float:
    """The slowest replica's sum, over the phases between collectives, of its slowest rank's CPU time."""
    replicas = {probe["replica"] for probe in ranks.values()}
    phases = ([probe["phases"] for probe in ranks.values() if probe["replica"] == replica] for replica in replicas)
    return max(float(np.max(each, axis=0).sum()) for each in phases)


def busiest(ranks: dict[int, dict[str, Any]]) -> float:
    return max(probe["cpu"] for probe in ranks.values())


@dataclass(frozen=True)
class Bench:
    fork_server: ForkServer | None
    folder: Path
    rounds: int

    @property
    def random_tokens(self) -> str:
        """The override for data that keeps a young router about even. On text it soon grows lopsided."""
        if not (path := self.folder / "random.npy").exists():
            np.save(path, np.random.default_rng(0).integers(0, 256, 1 << 20))
        return f"data.path={path}"

    def train(
        self,
        *overrides: str,
        config: Path | None = None,
        recipe: str = "probed",
        on_event: Callable[[Event], None] | None = None,
    ) -> Measured:
        output = Path(tempfile.mkdtemp(dir=self.folder))
        setup = prepare(load_config(Config, config, [*overrides, f"output={output}"]), 1, f"benchmarks.probe:{recipe}")
        outcome = launch(setup, Cluster(), on_event, self.fork_server)
        if outcome.status not in ("done", "stopped"):
            raise SystemExit(outcome.message)
        probes: dict[int, dict[int, dict[str, Any]]] = {}
        for path in output.glob("probe-*.jsonl"):
            for probe in map(json.loads, path.read_text().splitlines()):
                probes.setdefault(probe["step"], {})[probe["rank"]] = probe
        measured = Measured(list(read_events(output)), probes)
        shutil.rmtree(output)
        return measured
