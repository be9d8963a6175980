"""Runs scripts as `nonuniform run` does, from one fork server that has DeepSpeed loaded."""

import contextlib
import functools
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import distance

from nonuniform.coordinator.protocol import Launch
from nonuniform.coordinator.server import Outcome
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.launcher.script import rendezvous

SCRIPT = Path(__file__).with_name("deepspeed_script.py")
STOCK_SCRIPTS = Path(__file__).with_name("stock_scripts")
TOLERANCE = 1e-5
CLIP = 0.2


@dataclass
class Run:
    outcome: Outcome
    log: list
    results: dict
    """By rank, from those that got to the end of the script."""

    def events(self, kind):
        return [event for event in self.log if event["event"] == kind]

    def warnings(self, words=""):
        return [event["message"] for event in self.events("warning") if words in event["message"]]

    def sizes(self):
        """The number of working ranks in each layout in turn."""
        sizes = [sum(map(len, layout["tp"])) for layout in self.events("layout")]
        return [now for before, now in zip([None, *sizes], sizes, strict=False) if now != before]

    @property
    def first(self):
        """The results of a rank that was there from the start."""
        return min(self.results.values(), key=lambda result: result["first_step"])

    def weights(self):
        """Of the whole model. Every copy must have the same bits."""
        merged = {}
        for result in self.results.values():
            for key, value in result["weights"].items():
                assert torch.equal(merged.setdefault(key, value), value), key
        return merged

    def assert_matches(self, reference, tolerance=TOLERANCE, losses=True):
        for result in self.results.values() if losses else ():
            assert result["losses"]
            for step, loss in result["losses"].items():
                assert loss == pytest.approx(reference.first["losses"][step], abs=tolerance), step
                assert result["lr"][step] == pytest.approx(reference.first["lr"][step], rel=1e-12), step
        ours, theirs = self.weights(), reference.weights()
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert distance(ours[key], theirs[key]) <= tolerance, key


class Runner:
    def __init__(self, root):
        self.root = root
        self.fork_server = ForkServer(
            ["moe.integrations.deepspeed", "transformers.models.mixtral.modeling_mixtral", "stand_in"]
        )

    def script(self, path, world, *arguments, status="done", directory=None):
        log = []
        with contextlib.chdir(directory or self.root):  # A job without `output` leaves its last checkpoint there.
            launch = Launch("nonuniform.launcher.script:run_script", [str(path), *map(str, arguments)], world)
        with mock.patch.dict(os.environ), rendezvous(Cluster()):
            outcome = run_job(launch, Cluster(), None, log.append, self.fork_server)
        assert outcome.status == status, outcome.message
        return Run(outcome, log, {})

    def train(self, world, config=None, ours=None, faults=(), status="done", **options):
        """Run the tests' script with the plug-in, unless `stock`. Every fault must fire."""
        folder = Path(tempfile.mkdtemp(dir=self.root))
        config = {"train_batch_size": 12, "gradient_clipping": CLIP, "zero_allow_untested_optimizer": True} | (
            config or {}
        )
        config["zero_optimization"] = {"stage": options.pop("stage", 0), "reduce_bucket_size": 10_000}
        if config["zero_optimization"]["stage"] == 3:
            config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0}
        config["nonuniform"] = {"faults": list(faults)} | (ours or {})
        argument = json.dumps({"folder": str(folder), "config": config, **options}, default=str)
        run = self.script(SCRIPT, world, argument, status=status)
        run.results = {int(path.stem[7:]): torch.load(path) for path in sorted(folder.glob("result-*.pt"))}
        assert len(run.events("fault")) == len(faults), run.warnings()
        return run

    def switched(self, name, world, *arguments, stock=False, faults=(), ours=None, status="done"):
        """Run one of stock_scripts/, with the plug-in unless `stock`. Every fault must fire."""
        folder = Path(tempfile.mkdtemp(dir=self.root))
        setup = {"stock": stock, "ours": {"faults": list(faults)} | (ours or {})}
        (folder / "setup.json").write_text(json.dumps(setup, default=str))
        run = self.script(STOCK_SCRIPTS / name, world, *arguments, status=status, directory=folder)
        run.results = {int(path.stem[7:]): torch.load(path) for path in sorted(folder.glob("result-*.pt"))}
        assert len(run.events("fault")) == len(faults), run.warnings()
        return run

    def one_process(self, **options):
        """The reference: stock DeepSpeed on one rank, which has every expert and the whole batch."""
        return self._one_process(json.dumps(options, sort_keys=True, default=str))

    @functools.cache  # noqa: B019
    def _one_process(self, options):
        return self.train(1, stock=True, ep_size=1, **json.loads(options))
