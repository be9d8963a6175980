"""Runs legs of `switching_script.py`, and compares their results."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from harness import command, distance, environment

SCRIPT = Path(__file__).with_name("switching_script.py")
TOLERANCE = 1e-5


class Leg:
    """What the ranks that got to the end of a leg have left."""

    def __init__(self, folder, job):
        self.job = job
        self.ranks = [torch.load(path) for path in sorted(folder.iterdir())]

    def __getitem__(self, key):
        return self.ranks[0][key]

    def weights(self, when="last"):
        """Of the whole model. Every copy must have the same bits."""
        merged = {}
        for result in self.ranks:
            for key, value in result[when].items():
                assert torch.equal(merged.setdefault(key, value), value), key
        return merged

    def difference(self, other):
        """The largest of any weight tensor, relative to its norm."""
        ours, theirs = self.weights(), other.weights()
        assert ours.keys() == theirs.keys()
        return max(distance(ours[key], theirs[key]) for key in theirs)

    def assert_follows(self, unbroken, steps, tolerance=TOLERANCE):
        """It took just these `steps`, as the unbroken run did."""
        assert list(self["losses"]) == list(steps)
        for step in steps:
            assert self["losses"][step] == pytest.approx(unbroken["losses"][step], rel=0, abs=tolerance), step
            assert self["rates"][step] == pytest.approx(unbroken["rates"][step], rel=1e-12), step
            assert self["scales"].get(step) == unbroken["scales"].get(step), step
        if self["counters"][0] == unbroken["counters"][0]:
            assert self["counters"] == unbroken["counters"]
            assert self.difference(unbroken) <= tolerance

    def warnings(self, words="loading"):
        return self.job.warnings(words)


def stock(ds, world, *legs):
    """One job of stock DeepSpeed for all the `legs`."""
    return _run(ds, world, legs, "done")


def plugin(ds, world, leg, faults=(), status="done"):
    """Every fault must fire."""
    config = leg.get("config", {}) | {"nonuniform": {"faults": list(faults)} | leg.get("ours", {})}
    (result,) = _run(ds, world, [leg | {"stock": False, "config": config}], status)
    assert len(result.job.events("fault")) == len(faults)
    return result


def released(ds, code, world, leg):
    """On the plug-in of an earlier release, which is in the folder `code`."""
    argument = json.dumps([_complete(ds, leg | {"stock": False})], default=str)
    run = command("run", "--nproc", world, SCRIPT, argument, cwd=code, env=environment(PYTHONPATH=str(code)))
    assert run.returncode == 0, run.stderr


def _run(ds, world, legs, status):
    legs = [_complete(ds, leg) for leg in legs]
    job = ds.script(SCRIPT, world, json.dumps(legs, default=str), status=status)
    return [Leg(leg["results"], job) for leg in legs]


def _complete(ds, leg):
    return leg | {"config": _config(leg), "results": Path(tempfile.mkdtemp(dir=ds.root))}


def _config(leg):
    """Without clipping, in which stock counts a replicated expert twice."""
    zero = {"stage": leg.get("stage", 0), "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    config = {"train_batch_size": 12, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    return config | leg.get("config", {}) | {"zero_optimization": zero | leg.get("zero", {})}
