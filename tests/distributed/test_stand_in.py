"""The stand-in for NCCL is as hostile as it says. These tests call it directly, as a careless program would."""

import os
import threading
from pathlib import Path

import pytest
import stand_in
import torch
from harness import run_ranks, wait_for
from nccl.bindings import nccl
from stand_in.library import JUNK
from stand_in.record import FOLDER, assert_one_order

FLOAT, SUM = nccl.DataType.Float32, nccl.RedOp.Sum


def rank():
    return int(os.environ["RANK"])


def meet(name):
    """Wait for the other rank to get here."""
    folder = Path(os.environ[FOLDER])
    (folder / f"{name}-{rank()}").touch()
    wait_for((folder / f"{name}-{1 - rank()}").exists, 20)


class Raw:
    """A communicator of two ranks, and its stream."""

    def __init__(self, name, blocking=0, card=None):
        cuda = stand_in.activate().cuda
        cuda.set_device(rank() if card is None else card)
        path = Path(os.environ[FOLDER]) / name
        if rank() == 0:
            path.write_bytes(bytes(nccl.get_unique_id()))
        meet(name)
        config = nccl.Config()
        config.blocking = blocking
        self.handle = nccl.comm_init_rank_config(2, bytearray(path.read_bytes()), rank(), config)
        self.stream = cuda.Stream()

    def settle(self):
        wait_for(lambda: nccl.comm_get_async_error(self.handle) != nccl.Result.InProgress, 20)
        return self

    def add(self):
        """Launch a sum. Returns its output."""
        self.values, output = torch.ones(4), torch.zeros(4)
        self.stream.wait_stream(None)
        nccl.all_reduce(self.values.data_ptr(), output.data_ptr(), 4, FLOAT, SUM, self.handle, self.stream.cuda_stream)
        return output

    def warm(self):
        self.settle()
        output = self.add()
        self.settle().stream.record_event().synchronize()
        assert output.tolist() == [2] * 4
        return self


def returns_within(seconds, function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def results_come_late(_):
    raw = Raw("a")
    assert nccl.comm_get_async_error(raw.handle) == nccl.Result.InProgress
    output = raw.warm().add()
    too_early = raw.stream.record_event()
    event = raw.settle().stream.record_event()
    too_early.synchronize()
    assert output.isnan().all()
    event.synchronize()
    assert output.tolist() == [2] * 4
    meet("end")


def a_peer_that_has_ended_raises_nothing(_):
    raw = Raw("a").warm()
    meet("warm")
    if rank() == 0:
        output = raw.add()
        event = raw.settle().stream.record_event()
        assert not returns_within(0.5, event.synchronize)
        assert nccl.comm_get_async_error(raw.handle) == nccl.Result.Success
        os.environ[JUNK] = "zeros"  # Left to chance, it could be the stale result of the warm-up, which looks right.
        nccl.comm_abort(raw.handle)
        assert event.query() and output.tolist() == [0] * 4


def an_abort_waits_for_another_communicator_unless_grouped(_):
    first, second, third = (Raw(name).warm() for name in "abc")
    if rank() == 0:
        _output = third.add()
        third.settle()
        assert not returns_within(0.5, nccl.comm_abort, first.handle)

        def together():
            nccl.group_start()
            nccl.comm_abort(second.handle)
            nccl.comm_abort(third.handle)
            nccl.group_end()

        assert returns_within(20, together)
    meet("end")


def a_thread_that_waits_inside_a_call_blocks_the_abort(_):
    raw = Raw("a", blocking=1)
    if rank() == 0:
        assert not returns_within(0.5, raw.add)  # The peer never connects.
        assert not returns_within(0.5, nccl.comm_abort, raw.handle)
    meet("end")


def two_ranks_of_a_host_cannot_share_a_card(_):
    raw = Raw("a", card=0).settle()
    assert nccl.comm_get_async_error(raw.handle) == nccl.Result.InvalidUsage
    meet("end")


@pytest.mark.parametrize(
    "program",
    [
        results_come_late,
        a_peer_that_has_ended_raises_nothing,
        an_abort_waits_for_another_communicator_unless_grouped,
        a_thread_that_waits_inside_a_call_blocks_the_abort,
        two_ranks_of_a_host_cannot_share_a_card,
    ],
)
def test_it_keeps_the_rule(fork_server, on_stand_in, program):
    run_ranks(fork_server, program, 2)


def launch_in_opposite_orders(_):
    both = [Raw(name).warm() for name in "ab"]
    _outputs = [(raw.add(), raw.settle()) for raw in (both if rank() else reversed(both))]
    stand_in.activate().cuda.synchronize()
    meet("end")


def launch_from_two_threads(_):
    raw = Raw("a").warm()
    assert returns_within(20, raw.warm)
    meet("end")


def launch_before_it_is_ready(_):
    raw = Raw("a")
    with pytest.raises(nccl.NCCLError):
        raw.add()


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (launch_in_opposite_orders, "different orders"),
        (launch_from_two_threads, "both MainThread and"),
        (launch_before_it_is_ready, "before it was ready"),
    ],
)
def test_breaking_a_rule_fails_the_test(fork_server, tmp_path, monkeypatch, program, complaint):
    for name, value in stand_in.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    run_ranks(fork_server, program, 2)
    with pytest.raises(AssertionError, match=complaint):
        stand_in.check(tmp_path)


def test_three_ranks_can_disagree_though_no_two_do():
    assert_one_order([[["ab"], ["ca"]], [["ab"], ["bc"]], [["bc"], ["ca"]]])
    with pytest.raises(AssertionError, match="different orders"):
        assert_one_order([[["ca"], ["ab"]], [["ab"], ["bc"]], [["bc"], ["ca"]]])
