"""Each holder gets the plain sum of a unit's gradients, wherever its rows lie and however the buckets are cut."""

import numpy as np
import pytest
import torch
from harness import fault, run_ranks
from torch import nn

from nonuniform import AdamW, Batching, Init, Job, Scope, Shard

UNITS, WIDTHS = 12, {"small": 3, "large": 100, "other": 5}
"""With buckets of 4,000 bytes, only the large weight has one to itself."""


def in_turns(request):
    """A survivor's adopted units lie between its own."""
    placement = np.zeros_like(request.previous)
    for ranks in request.groups.ranks:
        working = ranks[request.speeds[ranks] > 0]
        placement[np.arange(UNITS), working[np.arange(UNITS) % len(working)]] = True
    return placement


def gradient_of(replica, width):
    return torch.randint(99, (UNITS, width), generator=torch.Generator().manual_seed(replica)).double()


def compare_sums(dp):
    shards = nn.ModuleList([Shard(UNITS, Scope.REPLICA), Shard(UNITS, Scope.REPLICA, policy=in_turns)])
    weights = [(shard, name, width) for shard in shards for name, width in WIDTHS.items()]
    for shard, name, width in weights:
        shard.add(name, (width,), torch.float64, Init())
    parallel = {"dp": dp, "tp": 2, "bucket_mb": 0.004}
    settings = {"parallel": parallel, "migration": {"overlap": False}, "faults": [fault(3, 0, "drain")]}
    job, sizes = Job(shards, AdamW(), Batching(dp, 1), settings), []
    for step in job.steps(6):
        with step:
            step.micro_batch(step.samples, last=False)
            terms = [shard[name] * gradient_of(job.rank // 2, width)[shard.ids] for shard, name, width in weights]
            step.backward(sum(term.sum() for term in terms), 1)
            before = shards[0].tensors["large"].exclusive_gradient_rows().values
            step.sum_gradients()
            for shard, name, width in weights:
                total = sum(gradient_of(replica, width) for replica in range(dp))
                assert torch.equal(shard.tensors[name].gradient, total[shard.held]), (step.number, name)
            assert shards[0].tensors["large"].gradient is before
        sizes.append(len(shards[1].ids))
    assert job.rank != 1 or (sizes[0], sizes[-1]) == (UNITS // 2, UNITS)


@pytest.mark.parametrize(("dp", "backend"), [(2, "gloo"), (3, "stand_in")], indirect=["backend"])
def test_sums_with_folds_in_place_and_in_buffers(fork_server, backend, dp):
    run_ranks(fork_server, compare_sums, 2 * dp, dp)


def sum_gradients_that_share_memory(_):
    weights = nn.ParameterList(torch.zeros(200_000, dtype=torch.float64) for _ in range(2))
    job = Job(weights, AdamW(), Batching(2, 1), {"parallel": {"dp": 2, "bucket_mb": 1}})
    for step in job.steps(1):
        with step:
            step.micro_batch(step.samples, last=True)
            # Autograd hands both weights a view of one tensor.
            step.backward(((weights[0].view(2, -1) + weights[1].view(2, -1)) * torch.ones(2, 100_000)).sum(), 1)
    assert step.grad_norm == pytest.approx(400_000**0.5, rel=1e-12)


def test_gradients_that_share_their_memory_are_each_summed_once(fork_server):
    run_ranks(fork_server, sum_gradients_that_share_memory, 2)
