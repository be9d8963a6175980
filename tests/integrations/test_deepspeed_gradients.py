"""A script that reads or changes gradients and state, when a failure or a mistake of its own comes in between."""

import textwrap

import pytest
import stand_in
from harness import fault
from test_deepspeed_scripts import script  # noqa: F401

pytestmark = pytest.mark.timeout(120)
START = """
from deepspeed import utils
from moe.integrations.deepspeed import MoE
torch.manual_seed(0)
model, zero = Model(), {"zero_optimization": {"stage": 1}}
model.moe = MoE(4, torch.nn.Linear(4, 4), 4, ep_size=int(os.environ["WORLD_SIZE"]), k=1, drop_tokens=False)
batch = torch.randn(32, 4, generator=torch.Generator().manual_seed(rank))

def die(*_):
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run(script):  # noqa: F811
    return lambda world, text, **more: script(world, START + textwrap.dedent(text), **more)


def test_the_optimizer_discards_the_gradients_of_experts_that_have_just_moved(run):
    text = """
        engine = start(lambda parameters: torch.optim.SGD(parameters, 0.1), model=model)
        for _ in range(4):
            engine.backward(engine(batch))
            engine.optimizer.zero_grad()
            before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
            engine.step()
            assert all(torch.equal(before.get(name, now), now) for name, now in model.named_parameters())
    """
    assert run(3, text, faults=[fault(2, 2, phase="backward")]).sizes() == [3, 2]


def test_a_discarded_batch_that_is_not_finite_leaves_no_trace(run):
    text = """
        engine = start(model=model)
        for index in range(4):
            engine.backward(engine(batch) * (float("nan") if index % 2 == 0 else 1))
            if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
                engine.zero_grad()
            if index:
                engine.step()
        assert engine.global_steps == 3 and all(parameter.isfinite().all() for parameter in model.parameters())
    """
    assert len(run(1, text).events("step")) == 3


def test_an_old_list_of_parameters_is_refused(run):
    text = """
        old = list(model.parameters())
        engine = start(model=model)
        engine.backward(engine(batch))
        for use in (lambda p: p.grad, lambda p: p.requires_grad_(False), utils.safe_get_full_fp32_param):
            with pytest.raises(InputError, match="from an old list"):
                use(old[-1])
        engine.step()
    """
    assert len(run(1, text).events("step")) == 1


def test_ranks_that_differ_in_their_backward_passes_are_told(run):
    text = """
        engine = start()
        for _ in range(1 + rank):
            engine.backward(engine(batch))
        engine.step()
    """
    assert "rank 0 is at engine.step while rank 1 is at the last" in run(2, text, status="refused").outcome.message


def test_moments_can_be_read_through_a_kill_and_after_a_load(run):
    """The ranks have different numbers of experts, and so make different numbers of calls."""
    text = """
        engine = start(model=model, config=zero)
        for index in range(3):
            engine.backward(engine(batch))
            engine.step()
            for name, parameter in list(model.named_parameters()):
                if (index, rank) == (1, 2) and name.endswith("bias"):
                    die()
                utils.safe_get_full_optimizer_state(parameter, "exp_avg")
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder, load_optimizer_states=False)
        assert not any(utils.safe_get_full_optimizer_state(p, "exp_avg").any() for p in model.parameters())
    """
    assert run(3, text).sizes() == [3, 2]


def test_values_that_leave_with_a_rank_are_not_lost_silently(run):
    text = """
        engine = start(model=model, config=zero | {"nonuniform": {"faults": faults, "parallel": {"expert_copies": 1}}})
        for _ in range(4):
            for parameter in model.parameters():
                utils.safe_set_full_fp32_param(parameter, torch.ones(parameter.shape))
            engine.backward(engine(batch))
            engine.step()
    """
    message = run(3, text, faults=[fault(2, 2, "drain")], status="error").outcome.message
    assert "a rank has left with the values that safe_set_*" in message


def test_junk_reaches_neither_a_gradient_nor_a_check_in_the_model(run, on_stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_JUNK", "ones")
    text = """
        from moe.layers.dispatcher import Trip
        from nonuniform.state.gradients import GradientSync

        def forward(inputs):
            chances = model.moe(inputs)[0].sigmoid()
            return torch.nn.functional.binary_cross_entropy(chances, torch.ones_like(chances))

        model.forward = forward
        engine = start(model=model)
        for index in range(5):
            if (index, rank) == (1, 3):
                Trip.collect = die
            if (index, rank) == (3, 2):
                GradientSync.launch_rest = die
            engine.backward(engine(batch))
            assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
            engine.step()
        assert engine.skipped_steps == 2
    """
    assert run(4, text).sizes() == [4, 3, 2] and stand_in.count_junk(on_stand_in)


def test_a_state_dict_loads_whole_or_not_at_all(run):
    text = """
        import copy
        as_in_stock = copy.deepcopy(model.state_dict())
        engine = start(model=model, config=zero | {"nonuniform": {"faults": faults, "parallel": {"expert_copies": 2}}})
        own = copy.deepcopy(model.state_dict())
        with pytest.raises(InputError, match="has no values for experts"):
            model.load_state_dict(as_in_stock, strict=False)
        with pytest.raises(InputError, match="cannot be copied"):
            copy.deepcopy(model)
        model.load_state_dict(own)
        while engine.global_steps < 5:
            train(engine)
        with pytest.raises(InputError, match="has no values for experts"):
            model.load_state_dict(own, strict=False)
        [own[name] for name, _ in model.named_parameters()]
    """
    result = run(4, text, faults=[fault(2, 3), fault(3, 1)], status="error")
    assert "KeyError" in result.outcome.message and "Experts have moved" in result.outcome.message
    assert len(result.warnings("load_state_dict after initialize")) == 1
