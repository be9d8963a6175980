"""Jobs over packed and masked data."""

import json
from collections import Counter

import harness
import numpy as np
import pytest
import torch
from chats import assistant, save_tokenizer, user, word, write_rows
from harness import configure, distance, fault, slow, train
from packed_reference import PackedReference

from moe.data.mixture import samples_of
from moe.training.recipe import Recipe, native
from moe.training.setup import MEGATRON
from nonuniform import InputError

SEQ_LEN = 40
DOCUMENTS = "data.packing=documents"


@pytest.fixture(autouse=True)
def packed_reference(monkeypatch):
    monkeypatch.setattr(harness, "reference_for", PackedReference)


@pytest.fixture
def mixture(tmp_path):
    """Text, of which some is too long for a sample, completions and chats."""
    random = np.random.default_rng(0)
    save_tokenizer(tmp_path / "tokenizer")
    rows = {
        "text": [{"text": word(random, 70)} for _ in range(20)],
        "completions": [{"prompt": word(random, 20), "completion": word(random, 6)} for _ in range(40)],
        "chats": [{"messages": [user(word(random, 8)), assistant(word(random, 8))]} for _ in range(20)],
    }
    sources = [
        {"path": str(write_rows(tmp_path / f"{name}.jsonl", rows[name])), "weight": 1, "name": name} for name in rows
    ]
    return [
        f"data={{seq_len: {SEQ_LEN}, tokenizer: {tmp_path / 'tokenizer'}, sources: {json.dumps(sources)}}}",
        "train.micro_batch=2",
        "train.schedule=constant",
        "validation={every: 3, fraction: 0.2, samples: 5}",
    ]


def recording(setup):
    """Each replica's passes leave their samples in the run folder."""
    recipe = native(setup)

    def record(module, arguments):
        _, batch = arguments
        if batch.training and batch.mesh.tp.index == 0:
            with (setup.config.output / "seen").open("a") as file:
                file.write("".join(f"{sample}\n" for sample in batch.samples))

    recipe.model.register_forward_pre_hook(record)
    return recipe


def steps_computed_twice(run):
    seen = Counter(map(int, (run.setup.config.output / "seen").read_text().split()))
    return {sample // run.setup.config.train.global_batch + 1 for sample, times in seen.items() if times > 1}


def largest_error(run, reference):
    saved = run.checkpoint()
    fields = ("weight", "exp_avg", "exp_avg_sq")
    return max(distance(saved.units(n, f), reference.state(n, f)) for n in reference.weights for f in fields)


@pytest.mark.parametrize("packing", ["documents", *slow("stream")])
def test_fine_tuning_through_a_kill_and_a_resume_is_exact(fork_server, tmp_path, mixture, packing):
    options = [*mixture, f"data.packing={packing}"]
    recipe = "test_packed_data:recording"
    kill = fault(3, 1, phase="backward")
    train(fork_server, tmp_path / "run", *options, "train.steps=4", "parallel.tp=3", faults=[kill], recipe=recipe)
    options.append("data.tokenizer=null")  # The run's copy, with its template.
    run = train(fork_server, tmp_path / "run", *options, "parallel={dp: 1, tp: 2, device: cpu}", recipe=recipe)
    assert len(run.events("failure")) == len(run.events("resume")) == 1
    assert run.degrees() == [[3, 3], [2, 3], [2]]
    assert steps_computed_twice(run) == {3}, "only the step that the kill aborted"
    reference = run.assert_exact()
    print(f"weights and moments differ by {largest_error(run, reference):.1e}")

    batch = reference.samples.read(range(6 * 7))
    real = np.ones(batch.counted.shape, bool) if batch.documents is None else batch.documents >= 0
    by_step = real.reshape(6, -1).sum(1)
    assert np.diff(batch.counted.reshape(6, -1).sum(1) / by_step).all(), "no step has the share of the one before"
    assert [sum(event["source_tokens"].values()) for event in run.events("step")] == by_step.tolist()
    assert real.all() == (packing == "stream")
    held_out = samples_of(run.setup.validation, SEQ_LEN, False, 0).read(range(5))
    loss = reference.losses(torch.from_numpy(held_out.ids), batch=held_out)[0]
    assert run.events("validation")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-9)


@pytest.mark.parametrize("packing", ["stream", *slow("documents")])
def test_passes_and_steps_with_nothing_to_count(fork_server, tmp_path, packing):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "abcdefg" * 10, "completion": "yes"}] * 3)
    options = [f"data={{path: {path}, packing: {packing}, shuffle: false, seq_len: 10}}"]
    options += ["train.global_batch=3", "train.micro_batch=1"]
    run = train(fork_server, tmp_path / "run", *options, recipe="test_packed_data:recording")
    assert [event["loss"] > 0 for event in run.events("step")][:4] == [False, False, True, False]
    assert not steps_computed_twice(run)
    run.assert_exact()


class Released(torch.nn.Module):
    """A model that knows neither masks nor documents."""

    def __init__(self, model):
        super().__init__()
        self.__dict__["_modules"] = model._modules
        self.call = model.forward

    def forward(self, ids, batch):
        return self.call(ids, batch)


def released(setup):
    model, initial = native(setup)
    return Recipe(Released(model), initial)


@pytest.mark.slow
def test_an_outside_recipe_gets_masks_and_must_take_documents(fork_server, tmp_path, mixture):
    recipe = "test_packed_data:released"
    train(fork_server, tmp_path / "stream", *mixture, recipe=recipe).assert_exact()
    run = train(fork_server, tmp_path / "packed", *mixture, DOCUMENTS, recipe=recipe, status="refused")
    assert "takes no `documents`" in run.outcome.message and not run.events("step")


@pytest.mark.slow
def test_the_megatron_recipe_takes_the_same_steps(megatron_fork_server, tmp_path, mixture):
    options = [*mixture, DOCUMENTS, "train.recompute=true"]
    run = train(megatron_fork_server, tmp_path / "run", *options, faults=[fault(2, 1)], recipe=MEGATRON)
    assert run.degrees() == [[2, 2], [1, 2]]
    run.setup = configure(tmp_path / "native", *options).model_copy(update={"config": run.setup.config})
    run.assert_exact()
    with pytest.raises(InputError, match=r"data\.packing.*moe_expert_capacity_factor"):
        configure(tmp_path / "other", *options, "megatron.moe_expert_capacity_factor=1", recipe=MEGATRON)


@pytest.mark.slow
def test_learned_positions_restart_at_each_document(megatron_fork_server, tmp_path):
    """Two documents in one sample have the loss that they have in a sample each."""
    path = write_rows(tmp_path / "a.jsonl", [{"text": "abcd"}, {"text": "efgh"}])
    options = [f"data.path={path}", DOCUMENTS, "megatron.position_embedding_type=learned_absolute", "train.steps=1"]
    options += ["train.warmup_steps=0"]
    runs = [
        train(megatron_fork_server, tmp_path / str(size), *options, *sizes, recipe=MEGATRON)
        for size, sizes in enumerate([["train.global_batch=1"], ["train.global_batch=2", "data.seq_len=5"]])
    ]
    together, apart = (run.events("step")[0]["loss"] for run in runs)
    assert together == pytest.approx(apart, rel=1e-9)
