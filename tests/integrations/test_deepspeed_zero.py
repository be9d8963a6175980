"""ZeRO-2 and ZeRO-3, whose state is in pieces. The reference is stock DeepSpeed, which has no `MoE` under ZeRO-3."""

import json
import textwrap

import pytest
import torch
from harness import fault, slow
from test_deepspeed_like_stock import TOLERANCES
from test_deepspeed_scripts import script  # noqa: F401

pytestmark = pytest.mark.timeout(180)
DENSE = {"gates": [], "dense_layers": 3}
AUTOEP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}}


def has_cut_experts(run):
    return any(".experts." in name for name in run.first["cut"])


@pytest.mark.slow
def test_zero3_matches_stock_on_the_same_ranks(ds):
    options = DENSE | {"stage": 3, "zero_init": True, "seeds": True, "config": {"gradient_accumulation_steps": 3}}
    run = ds.train(4, **options)
    run.assert_matches(ds.train(4, stock=True, **options))
    (warning,) = run.warnings()
    assert "does not follow stage3_param_persistence_threshold" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"passes": 2, "init": True},
        *slow({"passes": 1, "init": False, "dtype": "bfloat16"}, {"passes": 1, "init": True, "dtype": "half"}),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_habits_under_zero3(ds, options):
    words = ["partitioned.py", 2 if "dtype" in options else 4, json.dumps(options)]
    run, stock = ds.switched(*words), ds.switched(*words, stock=True)
    for rank, theirs in stock.results.items():
        ours = run.results[rank]
        assert ours["sizes"] == theirs["sizes"] and ours["read"].keys() == theirs["read"].keys()
        for name, values in theirs["read"].items():
            assert [value is None for value in ours["read"][name]] == [value is None for value in values], name
            flat = [
                torch.cat([torch.zeros(0), *(v.flatten() for v in each if v is not None)])
                for each in (ours["read"][name], values)
            ]
            assert (flat[0] - flat[1]).norm() <= TOLERANCES[options.get("dtype", "float32")] * flat[1].norm(), name


@pytest.mark.parametrize(
    ("stage", "model", "backend"),
    [
        (3, DENSE | {"zero_init": True, "recompute": "reentrant"}, "gloo"),
        pytest.param(2, {"ep_size": 1, "dense_layers": 1}, "stand_in", marks=pytest.mark.slow),
        pytest.param(3, {"ep_size": 1}, "gloo", marks=pytest.mark.slow),
        pytest.param(3, {"ep_size": 2, "dense_layers": 1, "recompute": True}, "stand_in", marks=pytest.mark.slow),
    ],
    ids=["3-dense", "2-experts", "3-experts", "3-resident-experts"],
    indirect=["backend"],
)
def test_a_kill_and_a_rejoin_change_nothing(ds, stage, model):
    options = {"steps": 8, "evaluate": True, "expert_buffers": False} | model
    faults = [fault(2, 0, phase="backward"), fault(3, 0, "rejoin"), fault(7, 2, phase="commit")]
    run = ds.train(4, stage=stage, faults=faults, await_rejoin=3, **options)
    reference = ds.one_process(**{k: v for k, v in options.items() if k not in ("ep_size", "zero_init", "recompute")})
    assert run.sizes() == [4, 3, 4, 3] and sorted(run.results) == [0, 1, 3]
    assert [event["step"] for event in run.events("step")] == list(range(1, 9))
    assert run.first["cut"] and has_cut_experts(run) == (model.get("ep_size") == 1)
    run.assert_matches(reference)
    for result in run.results.values():
        for step, loss in result["evaluated"].items():
            assert loss == pytest.approx(reference.first["evaluated"][step], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_sharded_experts_of_several_groups_in_the_usual_loop(ds, stage):
    """An interrupted step is skipped, and the loader keeps the batch whole."""
    # The ranks divide the dataset's 60 samples, or the sampler would repeat some that one process does not.
    config = {"train_batch_size": 16, "gradient_accumulation_steps": 2, "dataloader_drop_last": True}
    options = {"loop": "loader", "steps": 8, "dense_layers": 1, "evaluate": True, "expert_buffers": False}
    faults = [fault(2, 1, phase="forward"), fault(3, 1, "rejoin"), fault(5, 4, phase="backward")]
    run = ds.train(6, config, stage=stage, faults=faults, await_rejoin=3, **options)
    assert run.sizes() == [6, 5, 6, 5] and run.first["skipped"] == [1, 5] and has_cut_experts(run)
    run.assert_matches(ds.one_process(config=config, omit=[1, 5], **options), losses=False)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_autoep_with_sharded_experts(ds, stage):
    options = {"family": "mixtral", "steps": 4}
    run = ds.train(6, AUTOEP, stage=stage, faults=[fault(2, 3, phase="backward")], **options)
    assert run.sizes() == [6, 5] and has_cut_experts(run)
    run.assert_matches(
        ds.one_process(config={"expert_parallel": AUTOEP["expert_parallel"] | {"autoep_size": 1}}, **options)
    )


STACK = """
import copy
from torch import nn

class Stack(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.head = nn.Linear(width, 1)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.first = nn.Linear(4, width)
    def forward(self, inputs, skipped=()):
        hidden = self.first(inputs)
        for index, layer in enumerate(self.layers):
            hidden = hidden if index in skipped else hidden + layer(hidden).tanh()
        return self.head(hidden).square().mean()

def sgd(parameters):
    return torch.optim.SGD(parameters, 0.01)

def batch(*seed):
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(hash(seed) % 1000))

torch.manual_seed(0)
world = int(os.environ["WORLD_SIZE"])
config = {"train_batch_size": 4 * world, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
"""


def test_ranks_run_different_modules_under_zero2(script):  # noqa: F811
    """It also declares them out of order, and writes to weights in place. The reference is a plain torch loop."""
    text = """
        from deepspeed import utils
        model = Stack(8, 5)
        model.first.weight.requires_grad_(False)
        plain = copy.deepcopy(model)
        optimizer = sgd(plain.parameters())
        engine = start(sgd, config | {"zero_optimization": {"stage": 2}}, model=model)
        assert engine.job.state.fetcher.goes_stale
        aliases = model.state_dict()
        for step in range(3):
            optimizer.zero_grad()
            for turn in range(2):
                for other in range(world):
                    (plain(batch(step, turn, other), range(other + turn, 5, 2 + step)) / (2 * world)).backward()
                engine.backward(engine(batch(step, turn, rank), range(rank + turn, 5, 2 + step)))
                for ours, theirs in zip(model.parameters(), plain.parameters()) if turn and step else ():
                    torch.testing.assert_close(utils.safe_get_full_grad(ours), theirs.grad)
                if rank == 1:
                    with torch.no_grad():
                        torch.testing.assert_close(engine(batch(9)), plain(batch(9)))
                engine.step()
            optimizer.step()
            for each in (model, plain):
                each.layers[0].weight.data.mul_(0.5)
                each.first.weight.data.mul_(0.9)
            torch.testing.assert_close(aliases, plain.state_dict())
        for _ in range(1 + (rank == 0)):
            engine.backward(engine(batch(0)))
        dist.barrier()
    """
    run = script(3, STACK + textwrap.dedent(text), status="refused")
    assert len(run.events("step")) == 3 and "rank 0 is at a backward under ZeRO-2 while" in run.outcome.message


@pytest.mark.parametrize(("stage", "copies"), [(2, 2), *[pytest.param(3, n, marks=pytest.mark.slow) for n in (2, 1)]])
def test_a_rank_has_its_share_of_the_bytes(script, stage, copies):  # noqa: F811
    """Every storage of the process is counted: between two passes, and in the middle of a backward."""
    text = f"stage, copies = {stage}, {copies}" + textwrap.dedent("""
        import gc
        def stored():
            tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
            return sum({s.data_ptr(): s.nbytes() for s in (each.untyped_storage() for each in tensors)}.values())

        before, model = stored(), Stack(256, 32)
        whole = sum(parameter.nbytes for parameter in model.parameters())
        config |= {"zero_optimization": {"stage": stage}, "nonuniform": {"parallel": {"state_copies": copies}}}
        engine = start(sgd, config, model=model)
        for _ in range(2):
            engine.backward(engine(batch(rank)))
            engine.step()
        weights, seen = stored() - before, []
        model.layers[8].bias.register_hook(lambda _: seen.append(stored()))
        engine.backward(engine(batch(rank)))
        between, during = stored() - before - weights, seen[0] - before - weights
        if rank == 0:
            print(f"BYTES {stage=} {copies=} {whole=} {weights=} {between=} {during=}")
        share, layer = whole * copies / world, whole / 32
        assert abs(weights - whole * (stage == 2) - share) <= layer, (weights, whole)
        assert share <= between <= share + 3 * layer and during <= share + 6 * layer, (between, during)
        engine.step()
    """)
    assert len(script(4, STACK + text).events("step")) == 1


@pytest.mark.slow
def test_what_zero3_refuses(script):  # noqa: F811
    text = """
        from deepspeed import utils
        from deepspeed.runtime.zero import GatheredParameters
        from nonuniform.errors import JobError

        def refused(words, call, kind=InputError):
            with pytest.raises(kind, match=words):
                call()

        def write(modifier, writes=True):
            with GatheredParameters(model.first.weight, modifier_rank=modifier):
                if writes:
                    model.first.weight.data = torch.ones(8, 4)

        model = Stack(8, 2)
        engine = start(sgd, config | {"zero_optimization": {"stage": 3}}, model=model)
        refused("inside `with deepspeed.zero.GatheredParameters", model.first.weight.sum)
        refused("safe_get_local", lambda: utils.safe_get_local_fp32_param(model.first.weight))
        refused("save_16bit_model", engine.module_state_dict)
        assert not engine.save_16bit_model(folder)
        engine.backward(engine(batch(rank)))
        refused("between a step's first forward", lambda: write(0))
        while engine.global_steps < 3:
            engine.step()
            engine.backward(engine(batch(rank)))
        engine.step()
        engine.backward(engine(batch(rank)))
        engine.step()
        refused("modifier_rank=0, which is gone", lambda: write(0, writes=False), JobError)
        write(0)
        assert utils.safe_get_full_fp32_param(model.first.weight).eq(1).all()
    """
    run = script(3, STACK + textwrap.dedent(text), faults=[fault(2, 0)])
    assert run.sizes() == [3, 2] and len(run.warnings("save_16bit_model writes nothing")) == 1


@pytest.mark.slow
def test_generation_goes_on_through_a_kill_under_zero3(script):  # noqa: F811
    """The rank dies between two layers, when the first has added to the cache."""
    text = """
        import copy, transformers
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "initializer_range": 0.5}
        model = transformers.MixtralForCausalLM(
            transformers.MixtralConfig(vocab_size=23, num_hidden_layers=2, num_key_value_heads=2, **sizes)
        ).eval()
        options = {"inputs": torch.tensor([[3, 4 + rank]]), "min_new_tokens": 6, "max_new_tokens": 6}
        expected, calls = copy.deepcopy(model).generate(**options), []
        engine = start(config={"zero_optimization": {"stage": 3}}, model=model)

        def count(*_):
            calls.append(1)
            if (rank, len(calls)) == (1, 3):
                os.kill(os.getpid(), signal.SIGKILL)

        model.model.layers[1].register_forward_pre_hook(count)
        assert torch.equal(model.generate(**options), expected) and engine.live_ranks == [0, 2]
    """
    script(3, text)


@pytest.mark.slow
def test_one_copy_of_the_state_makes_a_failure_a_rollback(ds, tmp_path):
    ours = {"parallel": {"state_copies": 1}, "output": tmp_path, "checkpoint": {"every": 0}}
    options = DENSE | {"save": {"step": 2, "folder": tmp_path / "saved"}}
    run = ds.train(3, stage=3, ours=ours, faults=[fault(4, 1, phase="backward")], **options)
    assert [event["step"] for event in run.events("step")] == [1, 2, 3, 3, 4, 5, 6]
    run.assert_matches(ds.one_process(**DENSE))
