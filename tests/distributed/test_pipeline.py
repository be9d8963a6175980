"""Healthy pipelines: the trainer's and users' own, their memory, their side losses and their refusals."""

import json
from collections import Counter
from pathlib import Path

import harness
import pytest
import stand_in
import torch
from harness import ROOT, command, configure, distance, fault, of_kind, run_ranks, slow, train
from packed_reference import PackedReference
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from moe.data.read_ahead import ReadAhead
from moe.training.recipe import Recipe, native
from moe.training.setup import MEGATRON
from nonuniform import AdamW, Batching, InputError, Job, Pipeline
from nonuniform.comm.group import Group
from nonuniform.coordinator.client import Client

pytestmark = pytest.mark.timeout(180)
DEEP = ["model.num_hidden_layers=5", "train.steps=3", "train.micro_batch=1"]
VALIDATED = "validation={every: 2, samples: 5}"
TIED = "model.tie_word_embeddings=true"


def assert_like_one_process(fork_server, run, *options):
    """What the reference does not know: the routers' logged losses, and the validations."""
    alone = train(fork_server, run.setup.config.output / "alone", *options, "parallel={dp: 1, tp: 1, device: cpu}")
    logged = [("step", key) for key in ("loss", "grad_norm", "aux_loss", "z_loss", "tokens")]
    for kind, key in (*logged, ("validation", "loss")):
        ours, theirs = ([event[key] for event in each.events(kind)] for each in (run, alone))
        assert theirs and ours == pytest.approx(theirs, rel=1e-9, abs=0), key


def test_interleaved_uneven_tied_stages_with_tp_and_dp_are_exact(fork_server, tmp_path):
    options = [*DEEP, TIED, VALIDATED]
    run = train(fork_server, tmp_path, *options, "parallel.pp=2", "parallel.interleave=2")
    run.assert_exact()
    assert_like_one_process(fork_server, run, *options)
    assert len(run.events("worker")) == 8 and not run.events("warning")
    for event in run.events("step"):
        assert event["split"]["bubble"] > 0 and min(event["split"].values()) >= 0
        assert sum(event["split"].values()) <= event["seconds"] * (1 + 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(["parallel={dp: 2, pp: 2, tp: 1, ep: 2, interleave: 3}", TIED], id="ep"),
        *(
            pytest.param(options, id=name, marks=pytest.mark.slow)
            for name, options in {
                "a layer a stage": ["parallel={dp: 1, pp: 4, tp: 1}", "model.num_hidden_layers=2"],
                "recomputed": ["parallel={dp: 1, pp: 3, tp: 2}", "train.recompute=true", TIED],
                "one pass": ["parallel={dp: 2, pp: 2, tp: 1, interleave: 2}", "train.micro_batch=4"],
                "no pass": ["parallel={dp: 2, pp: 2, tp: 1}", "train.global_batch=1"],
                "verified": ["parallel={dp: 2, pp: 2, tp: 1}", "resilience.verify_every=2"],
                "muon": ["parallel={dp: 2, pp: 2, tp: 1}", "train.optimizer=muon"],
                "fsdp": ["parallel={dp: 2, pp: 2, tp: 1, interleave: 2, fsdp: true}", TIED, VALIDATED],
                "degrees": ["parallel={dp: 1, pp: 2, tp: 2, degrees: {attention: 1, vocabulary: 1}}", TIED],
            }.items()
        ),
    ],
)
def test_other_pipelines_keep_nccls_rules(fork_server, tmp_path, on_stand_in, options):
    run = train(fork_server, tmp_path, *DEEP, *options, "parallel.bucket_mb=0.001")
    run.assert_exact()
    assert run.events("backend")[0]["backend"] == "nccl" and stand_in.check(on_stand_in) > 50
    assert not run.events("warning") and all("bubble" in event["split"] for event in run.events("step"))


@pytest.mark.slow
def test_the_balance_over_the_batch_is_that_of_one_process(fork_server, tmp_path):
    options = [*DEEP, VALIDATED, "router.aux_loss_scope=batch"]
    run = train(fork_server, tmp_path, *options, "parallel={dp: 1, pp: 3, tp: 1, device: cpu}")
    assert_like_one_process(fork_server, run, *options)


@pytest.mark.slow
def test_only_the_straggler_is_found_slow_among_unlike_stages(fork_server, tmp_path):
    options = ["parallel={dp: 3, pp: 2, tp: 1, device: cpu}", "resilience.straggler_steps=4", "train.steps=16"]
    options += ["train.global_batch=12", "train.micro_batch=1", "resilience.drain_below_speed=0"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 3, "slow", factor=4)])
    layout = run.events("layout")[-1]
    assert [rank for rank, speed in layout["speeds"].items() if speed < 1] == ["3"]
    assert layout["batch"][1] < min(layout["batch"][0], layout["batch"][2])
    run.assert_exact()


def noting_reads(setup):
    read = ReadAhead.read

    def noted(self, positions, step):
        if positions != step:
            with (setup.config.output / f"reads-{Client.current().rank}").open("a") as log:
                print(positions.start, file=log)
        return read(self, positions, step)

    ReadAhead.read = noted
    return native(setup)


@pytest.mark.parametrize("packing", ["documents", *slow("stream")])
def test_masked_data_are_read_once_and_only_where_needed(fork_server, tmp_path, monkeypatch, packing):
    monkeypatch.setattr(harness, "reference_for", PackedReference)
    rows = [{"prompt": f"q{row}" * (1 + row % 2), "completion": "abcde"[: 1 + row % 5]} for row in range(200)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [*DEEP, f"data.path={tmp_path / 'rows.jsonl'}", f"data.packing={packing}"]
    options.append("parallel={dp: 1, pp: 3, tp: 1, interleave: 2}")
    run = train(fork_server, tmp_path / "run", *options, recipe=f"{__name__}:noting_reads")
    run.assert_exact()
    reads = {path.name: path.read_text().split() for path in (tmp_path / "run").glob("reads-*")}
    readers = (0, 1, 2) if packing == "documents" else (0, 2)
    assert reads == {f"reads-{rank}": list(map(str, range(21))) for rank in readers}


def masked_loop(argument):
    output, pp, micro_batch = argument
    setup = configure(Path(output) / "unused", "model.num_hidden_layers=3")
    model, initial = native(setup)
    data = torch.randint(256, (100, 11), generator=torch.Generator().manual_seed(0))
    settings = {"parallel": {"dp": 2, "pp": pp, "device": "cpu"}}
    job = Job(model, AdamW(lr=0.01), Batching(7, micro_batch), settings, initial=initial, pipeline=model.pipeline(10))

    def forward(batch, layers, hidden):
        ids = data[list(batch.samples)]
        output = model(ids, batch, layers=layers, hidden=hidden)
        if layers.stop < 5:
            return output
        kept = (ids[:, 1:] % 5 <= job.completed).flatten()[batch.tokens(10).mine]
        return output[kept].sum(), kept.sum()

    attempts = []
    for step in job.steps(4):
        attempts.append(step.number)
        with step:
            step.gradient_scale = 64.0 ** (pp - 1)
            step.run_pipeline(forward)
    assert attempts == ([1, 1, 2, 2, 3, 4] if micro_batch == 4 else [1, 1, 2, 2, 3, 3, 4, 4]), attempts


@pytest.mark.parametrize("micro_batch", [4, *slow(2)])
def test_the_routers_losses_keep_their_strength_under_an_unannounced_mask(fork_server, tmp_path, micro_batch):
    whole, cut = (
        of_kind(run_ranks(fork_server, masked_loop, 2 * pp, [str(tmp_path), pp, micro_batch])[1], "step")
        for pp in (1, 2)
    )
    for key in ("loss", "grad_norm", "aux_loss"):
        assert [event[key] for event in cut] == pytest.approx([event[key] for event in whole], rel=1e-9, abs=0)
    assert "bubble" not in whole[0]["split"]


def plain_model():
    """Two frozen layers come first, and the last chunk begins by changing its input in place."""
    torch.manual_seed(0)
    layers = [nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)]
    model = nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Linear(4, 1)).double()
    model[0].requires_grad_(False)
    return model, torch.randn(100, 3, dtype=torch.float64)


def plain_loop(argument):
    folder, parallel, faults = argument
    model, data = plain_model()
    pipeline = Pipeline(model, seq_len=1, width=4, dtype=torch.float64)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    job = Job(model, optimizer, Batching(5, 1), {"parallel": parallel, "faults": faults}, pipeline=pipeline)
    seen, start_messages = Counter(), Group.start_messages

    def counted(group, sends, receives):
        seen["transfers"] += group is job.mesh.pipeline and job.completed == 3
        return start_messages(group, sends, receives)

    def forward(batch, layers, hidden):
        if hidden is None:
            hidden = data[list(batch.samples)][batch.tokens(1).mine]
        seen["empty passes"] += not batch.samples
        seen["no tokens"] += bool(batch.samples) and not len(hidden)
        seen["gradients for frozen layers"] += layers.start <= 2 and hidden.requires_grad
        hidden = model[layers.start : layers.stop](hidden)
        return hidden if layers.stop < len(model) else ((hidden - 1).square().sum(), len(hidden))

    Group.start_messages = counted
    for step in job.steps(4):
        with step:
            step.run_pipeline(forward)
    torch.save((model.state_dict(), dict(seen)), f"{folder}/{job.rank}.pt")


def run_plain_loop(fork_server, folder, parallel, faults=()):
    """Checks it against plain torch. Returns what the ranks saw."""
    world = parallel["dp"] * parallel["pp"] * parallel["tp"]
    _, events = run_ranks(fork_server, plain_loop, world, [str(folder), parallel, list(faults)])
    assert len(of_kind(events, "fault")) == len(faults)
    model, data = plain_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for event, rows in zip(of_kind(events, "step"), data[:20].split(5), strict=True):
        optimizer.zero_grad()
        (loss := (model(rows) - 1).square().mean()).backward()
        optimizer.step()
        assert event["loss"] == pytest.approx(loss.item(), rel=1e-9)
    saved = {int(path.stem): torch.load(path) for path in folder.glob("*.pt")}
    for name, weight in model.state_dict().items():
        copies = [weights[name] for weights, _ in saved.values() if weights[name].numel()]
        assert copies and all(distance(copy, weight) < 1e-9 for copy in copies), name
    return {rank: Counter(seen) for rank, (_, seen) in saved.items()}


def test_plain_modules_with_frozen_layers_empty_passes_and_idle_ranks(fork_server, tmp_path):
    seen = run_plain_loop(fork_server, tmp_path, {"dp": 2, "pp": 2, "tp": 2, "ep": 4, "interleave": 2})
    total = sum(seen.values(), Counter())
    assert total["empty passes"] and total["no tokens"] and not total["gradients for frozen layers"]
    # In each of three passes: three boundaries in forward, and only two in backward.
    assert [each["transfers"] for each in seen.values()] == [3 * 5] * 8


@pytest.mark.slow
def test_the_same_loop_without_stages(fork_server, tmp_path):
    assert not run_plain_loop(fork_server, tmp_path, {"dp": 1, "pp": 1, "tp": 1})[0]["transfers"]


def test_a_stage_that_runs_all_chunks_sends_nothing(fork_server, tmp_path):
    parallel = {"dp": 2, "pp": 2, "tp": 1, "interleave": 2}
    seen = run_plain_loop(fork_server, tmp_path, parallel, [fault(2, 1, phase="backward")])
    assert seen[0]["transfers"] == 0 and seen[2]["transfers"] > 0


def use_weights_at_times(_):
    """Each stage's second layer is used only in the first pass, and the last stage ignores its input in the last."""
    torch.manual_seed(0)
    model, plain = (nn.ModuleList(nn.Linear(2, 2) for _ in range(4)).double() for _ in range(2))
    plain.load_state_dict(model.state_dict())

    def run(modules, index, layers, hidden):
        if hidden is None or (index, layers.start) == (3, 2):
            hidden = torch.ones(1, 2, dtype=torch.float64)
        for layer in layers[: 1 if index else 2]:
            hidden = modules[layer](hidden)
        return hidden if layers.stop < 4 else (hidden.square().sum(), 1)

    sum(run(plain, index, range(2, 4), run(plain, index, range(2), None))[0] for index in range(4)).backward()
    norm = nn.utils.get_total_norm([weight.grad / 4 for weight in plain.parameters()])
    pipeline = Pipeline(model, seq_len=1, width=2, dtype=torch.float64)
    job = Job(model, AdamW(lr=0), Batching(4, 1), {"parallel": {"dp": 1, "pp": 2}}, pipeline=pipeline)
    for step in job.steps(2):
        with step:
            step.run_pipeline(lambda batch, layers, hidden: run(model, batch.index, layers, hidden))
        assert step.grad_norm == pytest.approx(norm.item(), rel=1e-12)


def test_a_weight_or_an_input_that_only_some_passes_use(fork_server):
    assert len(of_kind(run_ranks(fork_server, use_weights_at_times, 2)[1], "step")) == 2


def note_communicators(_):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    settings = {"parallel": {"dp": 2, "pp": 2, "tp": 2}, "faults": [fault(2, 7, phase="commit")]}
    job = Job(model, AdamW(), Batching(4, 1), settings, pipeline=Pipeline(model, seq_len=2, width=2))
    communicators = set()

    def forward(batch, layers, hidden):
        communicators.add(job.mesh.pipeline.communicator)
        hidden = model[layers.start](torch.ones(2, 2)[batch.tokens(2).mine] if hidden is None else hidden)
        return hidden if layers.start == 0 else (hidden.sum(), len(hidden))

    for step in job.steps(4):
        with step:
            step.run_pipeline(forward)
    assert len(communicators) == (1 if job.rank < 4 else 2)


@pytest.mark.slow
def test_an_untouched_pipeline_keeps_its_communicator(fork_server, on_stand_in):
    assert len(of_kind(run_ranks(fork_server, note_communicators, 8)[1], "failure")) == 1


def count_what_is_held(argument):
    folder, interleave = argument
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(8, 8) for _ in range(4 * interleave))
    settings = {"parallel": {"pp": 4, "interleave": interleave, "dp": 1}}
    job = Job(model, AdamW(), Batching(12, 1), settings, pipeline=Pipeline(model, seq_len=2, width=8))
    activations, outputs, most = [], [], Counter()

    def forward(batch, layers, hidden):
        inner = model[layers.start](torch.ones(2, 8) if hidden is None else hidden).tanh()  # Backward needs it.
        output = inner + 1
        activations.append(StorageWeakRef(inner.untyped_storage()))
        for name, storages in (("activations", activations), ("outputs", outputs)):
            most[name] = max(most[name], sum(not storage.expired() for storage in storages))
        outputs.append(StorageWeakRef(output.untyped_storage()))
        return output if layers.stop < len(model) else (output.sum(), 2)

    for step in job.steps(2):
        with step:
            step.run_pipeline(forward)
    assert all(storage.expired() for storage in activations + outputs)
    Path(folder, f"{job.rank}.json").write_text(json.dumps(most))


@pytest.mark.parametrize(
    ("interleave", "held"), [(1, [4, 3, 2, 1]), pytest.param(2, [11, 9, 7, 5], marks=pytest.mark.slow)]
)
def test_a_stage_holds_only_the_schedules_activations_and_frees_what_it_sent(fork_server, tmp_path, interleave, held):
    run_ranks(fork_server, count_what_is_held, 4, [str(tmp_path), interleave])
    most = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert [each["activations"] for each in most] == held
    assert max(each["outputs"] for each in most) <= 2


def misuse(mistake):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    pipeline = None if mistake == "no pipeline" else Pipeline(model, seq_len=1, width=2)
    job = Job(model, AdamW(), Batching(2, 1), {"parallel": {"dp": 1, "pp": 2}}, pipeline=pipeline)

    def forward(batch, layers, hidden):
        if hidden is not None:
            return model[1](hidden).sum()
        return model[0](torch.ones(1, 2)).to(torch.float16 if mistake == "dtype" else torch.float32)

    for step in job.steps(1):
        with step:
            if mistake == "micro_batches":
                next(step.micro_batches())
            step.run_pipeline(forward)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no pipeline", "pass Job(pipeline=Pipeline(...))"),
        ("micro_batches", "use step.run_pipeline"),
        ("dtype", "returned (1, 2) in torch.float16 after layer 0"),
        ("no count", "returned a Tensor after the last layer"),
    ],
)
def test_a_mistake_in_the_loop_is_named(fork_server, mistake, message):
    outcome, _ = run_ranks(fork_server, misuse, 2, mistake, status="refused")
    assert message in outcome.message


def uncut(setup):
    return Recipe(nn.Linear(1, 1), None)


def test_the_trainer_refuses_what_it_cannot_cut(fork_server, tmp_path):
    with pytest.raises(InputError, match=r"parallel\.pp x parallel\.interleave is 6, but the model has only 4 layers"):
        configure(tmp_path, "parallel.pp=3", "parallel.interleave=2")
    with pytest.raises(InputError, match=r"parallel\.pp is 2, but Megatron's script has no pipeline"):
        configure(tmp_path, "parallel.pp=2", recipe=MEGATRON)
    run = train(fork_server, tmp_path, "parallel={dp: 1, pp: 2, tp: 1}", recipe=f"{__name__}:uncut", status="refused")
    assert "cannot be cut into stages" in run.outcome.message


@pytest.mark.slow
def test_the_example_in_the_docs_runs(tmp_path):
    example = (ROOT / "docs/pipelines.md").read_text().split("```python\n")[1].partition("```")[0]
    (tmp_path / "train.py").write_text(example)
    result = command("run", "--nproc", 4, "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "\n5 5." in result.stdout
