"""What users' own code may ask of autograd and of the layers, whose backward passes are written by hand."""

import pytest
import torch
import torch.nn.functional as F

from nonuniform import AdamW, Batching, InputError, Job
from nonuniform.layers import Attention, GatedMLP


@pytest.fixture
def in_a_step():
    jobs = []

    def begin(layer):
        jobs.append(Job(layer, AdamW(), Batching(1, 1)))
        step = jobs[0].begin()
        hidden = torch.randn(5, 8, dtype=torch.float64, requires_grad=True)
        return jobs[0], hidden, step.micro_batch(step.samples, last=False).tokens(5)

    yield begin
    jobs[0].close()


def plain_gradient(mlp, hidden):
    gate, up, down = (mlp.columns[name].detach().flatten(0, 1).requires_grad_() for name in ("gate", "up", "down"))
    return torch.autograd.grad((F.silu(hidden @ gate.T) * (hidden @ up.T) @ down).sum(), gate)[0][:, None]


def test_asking_for_a_gradient_leaves_the_steps_alone(in_a_step):
    _, hidden, tokens = in_a_step(mlp := GatedMLP(8, 6, dtype=torch.float64, init_std=1))
    loss, right = mlp(hidden, tokens).sum(), plain_gradient(mlp, hidden)
    torch.testing.assert_close(torch.autograd.grad(loss, mlp.columns["gate"], retain_graph=True)[0], right)
    torch.autograd.grad(loss, hidden, retain_graph=True)
    loss.backward()
    torch.testing.assert_close(mlp.columns.tensors["gate"].gradient, right)


def test_an_unfinished_step_does_not_reach_the_gradient_after_the_job(in_a_step):
    job, hidden, tokens = in_a_step(mlp := GatedMLP(8, 6, dtype=torch.float64, init_std=1))
    mlp(hidden, tokens).sum().backward()
    job.close()
    mlp(hidden, tokens).sum().backward()
    torch.testing.assert_close(mlp.columns["gate"].grad, plain_gradient(mlp, hidden))


def test_a_second_derivative_is_refused(in_a_step):
    _, hidden, tokens = in_a_step(mlp := GatedMLP(8, 6, dtype=torch.float64))
    with pytest.raises(InputError, match="create_graph"):
        torch.autograd.grad(mlp(hidden, tokens).sum(), hidden, create_graph=True)


def test_a_norm_that_the_user_put_in_is_called(in_a_step):
    _, hidden, tokens = in_a_step(attention := Attention(8, 2, 1, 4, dtype=torch.float64, qk_norm="head", init_std=1))
    usual = attention(hidden, tokens)
    attention.query_norm = torch.nn.RMSNorm(4, 1e-6, dtype=torch.float64)
    torch.testing.assert_close(attention(hidden, tokens), usual)
    attention.key_norm = torch.nn.LayerNorm(4, dtype=torch.float64)
    assert not torch.allclose(attention(hidden, tokens), usual)
