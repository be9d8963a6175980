"""A group's collectives, even and uneven, against plain sums, on gloo and on the stand-in for NCCL."""

from types import SimpleNamespace

import pytest
import stand_in
import torch
from harness import run_ranks
from torch import nn

from nonuniform import AdamW, Batching, Interrupted, Job
from nonuniform.comm import collectives
from nonuniform.comm.group import Group
from nonuniform.metrics.timers import Meter

# The last is above the size from which gloo's own all-gather and all-reduce are used.
SPLITS = [[2, 2, 2], [3, 3, 1], [3, 0, 1], [0, 0, 0], [0, 5, 0], [70_000, 70_001, 3]]


def numbers(rank, rows, dtype=torch.float64):
    return torch.randint(20, (rows, 2), generator=torch.Generator().manual_seed(rank)).to(dtype)


def compare_with_plain_torch(_):
    world = Job(nn.Identity(), AdamW(), Batching(3, 1)).mesh.world
    rank, ranks = world.rank, range(3)
    kinds = stand_in.activate().kinds if stand_in.is_on() else {}
    kinds.clear()
    for rows in SPLITS:
        for dtype in (torch.float64, torch.bfloat16, torch.int64):
            gathered = world.gather(numbers(rank, rows[rank], dtype), rows)
            assert torch.equal(gathered, torch.cat([numbers(peer, rows[peer], dtype) for peer in ranks]))
            total = sum(numbers(peer, sum(rows), dtype) for peer in ranks)
            assert torch.equal(world.reduce_scatter(numbers(rank, sum(rows), dtype), rows), total.split(rows)[rank])
            assert torch.equal(world.all_reduce(numbers(rank, sum(rows), dtype)), total)
            assert torch.equal(world.copy_from(1, numbers(rank, sum(rows), dtype)), numbers(1, sum(rows), dtype))
    assert torch.equal(world.stack(numbers(rank, 4).T), torch.stack([numbers(peer, 4).T for peer in ranks]))
    for collective, count in ((collectives.gather, 2), (collectives.reduce_scatter, 6)):
        values = torch.ones(count, requires_grad=True)
        collective(values, [2, 2, 2], world).mul_(2).sum().backward()  # A caller may change the result in place.
        assert values.grad.tolist() == [12 // count] * count
    assert world.all_reduce(torch.tensor(rank + 1.0)) == 6
    assert world.stack_counts(torch.tensor([rank, 2**32 - 1])).tolist() == [[peer, 2**32 - 1] for peer in ranks]
    assert world.stack_bytes(b"%d" % rank) == [b"0", b"1", b"2"]
    assert [world.broadcast(data if rank == 2 else None, 2) for data in (b"text", b"")] == [b"text", b""]
    assert not stand_in.is_on() or set(kinds) == {"all_gather", "reduce_scatter", "all_reduce", "broadcast"}
    world.stack_bytes(b"")


@pytest.mark.parametrize("backend", ["gloo", "stand_in"], indirect=True)
def test_each_collective_is_right_and_nccls_are_native(fork_server, backend):
    run_ranks(fork_server, compare_with_plain_torch, 3)


class Echo:
    """A communicator whose peer sends what this rank does, with `spoil` applied to the result."""

    def __init__(self, spoil):
        self._spoil = spoil

    def all_gather(self, output, values):
        self._spoil(output.copy_(values.expand_as(output)))
        return SimpleNamespace(wait=lambda: None)


def test_a_result_that_arrives_after_the_generation_broke_is_not_returned():
    generation = SimpleNamespace(check=lambda: None)

    def interrupt():
        raise Interrupted

    work = SimpleNamespace(wait=lambda: setattr(generation, "check", interrupt))
    communicator = SimpleNamespace(all_reduce=lambda values: work)
    group = Group("tokens", [0, 1], 0, torch.device("cpu"), generation, communicator, Meter(torch.device("cpu")))
    with pytest.raises(Interrupted):
        group.all_reduce(torch.ones(1))


@pytest.mark.parametrize("how", ["stale", "one part"])
@pytest.mark.parametrize(("method", "message"), [("stack_counts", torch.tensor([3, 4])), ("stack_bytes", b"abcd")])
def test_junk_that_looks_right_is_not_believed(how, method, message):
    results, reasons = [], []

    def spoil(output):
        if results and how == "stale":
            output.copy_(results[0])
        elif results:
            output[1, 0] = 1
        results.append(output.clone())

    generation = SimpleNamespace(number=1, check=lambda: None, fail=reasons.append)
    group = Group("tokens", [0, 1], 0, torch.device("cpu"), generation, Echo(spoil), Meter(torch.device("cpu")))
    assert [list(row) for row in getattr(group, method)(message)] == [list(message)] * 2
    with pytest.raises(Interrupted):
        getattr(group, method)(message)
    assert reasons == ["rank 0 received a message that its peers did not send"]
