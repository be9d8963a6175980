"""A job over a mixture of shards and documents."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from harness import fault, train

from moe.data.mixture import samples_of
from moe.training.recipe import native

WEIGHTS = {"shards": 0.55, "rows": 0.3, "lines": 0.15}


def recording(setup):
    """Each pass leaves its positions and ids in the run folder."""
    recipe = native(setup)

    def record(module, arguments):
        ids, batch = arguments
        if torch.is_grad_enabled():
            with (setup.config.output / "seen.jsonl").open("a") as file:
                file.write(json.dumps(list(zip(batch.samples, ids.tolist(), strict=True))) + "\n")

    recipe.model.register_forward_pre_hook(record)
    return recipe


def seen(run):
    lines = (run.setup.config.output / "seen.jsonl").read_text().splitlines()
    return sorted({(position, tuple(ids)) for line in lines for position, ids in json.loads(line)})


def test_a_mixture_takes_the_same_samples_through_a_kill_and_a_resume_on_another_layout(fork_server, tmp_path):
    """A sample's source shows in its ids: 0 to 31, 32 to 63, or 64 to 95."""
    random = np.random.default_rng(0)
    (tmp_path / "shards").mkdir()
    for index in range(3):
        np.save(tmp_path / f"shards/{index}.npy", random.integers(32, size=333))
    rows, lines = (bytes(random.integers(low, low + 32, size=150).tolist()).decode() for low in (32, 64))
    pq.write_table(pa.table({"text": [rows]}), tmp_path / "rows.parquet")
    (tmp_path / "lines.jsonl.zst").write_bytes(pa.compress(json.dumps({"text": lines}).encode(), "zstd"))
    sources = [{"path": f"{tmp_path / name}*", "weight": weight, "name": name} for name, weight in WEIGHTS.items()]
    options = [f"data.sources={json.dumps(sources)}", "train.schedule=constant", "train.global_batch=30"]
    options += ["train.micro_batch=16", "validation={every: 6, fraction: 0.2, samples: 5}"]
    recipe = "test_mixed_data:recording"

    unbroken = train(
        fork_server, tmp_path / "unbroken", *options, "parallel={dp: 1, device: cpu, tp: 1}", recipe=recipe
    )
    train(fork_server, tmp_path / "run", *options, "train.steps=3", faults=[fault(2, 0)], recipe=recipe)
    run = train(fork_server, tmp_path / "run", *options, "parallel={dp: 3, device: cpu, tp: 1}", recipe=recipe)
    assert len(run.events("failure")) == len(run.events("resume")) == 1
    assert run.degrees() == [[2, 2], [1, 2], [1, 1, 1]]
    assert seen(run) == seen(unbroken) and [position for position, _ in seen(run)] == list(range(6 * 30))
    reference = run.assert_exact()

    chosen = np.array([ids for _, ids in seen(run)])[:, 1:] // 32
    assert np.bincount(chosen.flat) / chosen.size == pytest.approx(list(WEIGHTS.values()), rel=0.01, abs=0)
    taken = [dict(zip(WEIGHTS, np.bincount(step), strict=True)) for step in chosen.reshape(6, -1)]
    assert [event["source_tokens"] for event in run.events("step")] == taken
    held_out = torch.from_numpy(samples_of(run.setup.validation, 10, False, 0).batch(range(5)))
    assert run.events("validation")[-1]["loss"] == pytest.approx(reference.losses(held_out)[0].item(), rel=1e-9)
