"""Recipes that put direct timers inside a worker of the ordinary trainer, and log them at each commit."""

import ctypes
import json
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from benchmarks.paths import Tracer
from benchmarks.turns import Turns
from moe.layers.experts import Experts
from moe.training import trainer
from moe.training.recipe import Recipe, native
from moe.training.setup import Setup
from nonuniform import Job, Step, cpu
from nonuniform.comm.group import Group
from nonuniform.coordinator.client import Generation
from nonuniform.partition.layout import Mask
from nonuniform.partition.policy import Policy, Request

_SECONDS_A_TOKEN = 0.0015
_heap: deque[int] = deque()
_expert_rows: Counter[str] = Counter()


def _after_each_commit(call: Callable[[Job, Step], None]) -> None:
    attempt = Job._attempt

    def watched(job: Job, *arguments: Any, **options: Any) -> Iterator[Step]:
        for step in attempt(job, *arguments, **options):
            yield step
        call(job, step)

    Job._attempt = watched


def probed(setup: Setup, tracer: Tracer | None = None) -> Recipe:
    wait, vote = Group.wait, Generation.vote
    marks, totals, voting = [time.thread_time()], {"cpu": 0.0, "heartbeats": 0.0}, [0.0]

    def timed_wait(group: Group, *arguments: Any) -> None:
        wait(group, *arguments)
        # Afterwards, since the `slow` fault burns a phase's extra time as the wait begins.
        if group.name.startswith("tokens"):
            marks.append(time.thread_time())

    def timed_vote(generation: Generation, *arguments: Any, **fields: Any) -> Any:
        start = time.perf_counter()
        orders = vote(generation, *arguments, **fields)
        voting[0] = time.perf_counter() - start
        return orders

    def log(job: Job, step: Step) -> None:
        marks.append(time.thread_time())
        trace = [] if tracer is None else tracer.take()
        client = next(thread for thread in threading.enumerate() if thread.name == "nonuniform.client")
        now = {"cpu": time.process_time(), "heartbeats": time.clock_gettime(time.pthread_getcpuclockid(client.ident))}
        fields = [field for _, tensor in job.state.tensors() for field in tensor.fields.items()]
        heap = [_heap.popleft() for _ in range(len(_heap))]
        record = {key: now[key] - totals[key] for key in now} | {
            "step": step.number,
            "rank": job.rank,
            "replica": job.rank // setup.config.parallel.tp,
            "phases": np.diff(marks).tolist(),
            "trace": trace,
            "expert_rows": list(_expert_rows.values()),
            "vote": voting[0],
            "heap": max(heap, default=0),
            "optimizer": sum(rows.values.nbytes for name, rows in fields if name != "weight"),
        }
        with (setup.config.output / f"probe-{job.rank}.jsonl").open("a") as log:
            print(json.dumps(record), file=log)
        totals.update(now)
        _expert_rows.clear()
        marks[:] = [time.thread_time()]
        if tracer is not None:
            tracer.restart_clock()

    Group.wait, Generation.vote = timed_wait, timed_vote
    _after_each_commit(log)
    return native(setup)


def traced(setup: Setup) -> Recipe:
    """Also logs every launch and wait, as `paths.py` needs, and the rows that each layer's experts get."""
    trainer.NATIVE = setup.recipe  # The model is the trainer's own, so it may lend.
    recipe = probed(setup, Tracer())
    # Otherwise attention's mean over a long sequence outweighs the tokens, and an untrained router is lopsided.
    recipe.model.layers[0].register_forward_pre_hook(lambda _, given: (given[0] * 50, *given[1:]))
    for name, module in recipe.model.named_modules():
        if isinstance(module, Experts):
            module.register_forward_hook(lambda _, __, rows, name=name: _expert_rows.update({name: len(rows)}))
    return recipe


def weighed(setup: Setup) -> Recipe:
    """Also samples the bytes that glibc's allocator has handed out. Resident size would hide a peak's end."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Info

    def in_use() -> int:
        counts = mallinfo().counts
        return counts[4] + counts[7]  # hblkhd + uordblks

    def sample(before: int) -> None:
        while True:
            _heap.append(in_use() - before)
            time.sleep(0.002)

    threading.Thread(target=sample, args=(in_use(),), daemon=True).start()
    return probed(setup)


def weighed_tensors(setup: Setup) -> Recipe:
    """Without oneDNN, whose compiled kernels take up to 100 MB of the heap and have no like in a GPU's memory."""
    cpu.prefers_onednn = lambda dtype: False
    return weighed(setup)


def taking_turns(setup: Setup) -> Recipe:
    """Job 0 of those whose outputs share a folder. See `turns.py`."""
    turns = Turns(setup.config.output.parent, 0, int(os.environ["RANK"]))

    def end_turn(job: Job, step: Step) -> None:
        if step.training:
            turns.end_step(step.loss, final=step.number == setup.config.train.steps)

    _after_each_commit(end_turn)
    return native(setup)


def trading(setup: Setup) -> Recipe:
    """Each rebalancing swaps every other expert between the two ranks."""
    recipe = probed(setup)

    def trade(request: Request, usual: Policy = recipe.model.layers[0].mlp.experts.policy) -> Mask:
        if not request.thorough:
            return request.previous if request.previous.any() else usual(request)
        return request.previous ^ (np.arange(len(request.previous)) % 2 == 0)[:, None]

    for block in recipe.model.layers:
        block.mlp.experts.policy = trade
    return recipe


def pinned(setup: Setup) -> Recipe:
    """Rank 0's training thread has the first core to itself. Every other thread runs on the rest."""
    begin, (first, *rest) = Job.begin, sorted(os.sched_getaffinity(0))

    def pinning_begin(job: Job, *arguments: Any, **options: Any) -> Step | None:
        step = begin(job, *arguments, **options)
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, [first] if (job.rank, thread) == (0, os.getpid()) else rest)
        return step

    Job.begin = pinning_begin
    return probed(setup)


def on_device(setup: Setup, build: Callable[[Setup], Recipe] = probed) -> Recipe:
    """Each attention and MoE layer also sleeps for a fixed time a token, as a host waits for its GPU."""
    recipe = build(setup)

    def wait(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        if len(output):
            time.sleep(seconds := _SECONDS_A_TOKEN * len(output))
            output.register_hook(lambda _: time.sleep(2 * seconds))

    for block in recipe.model.layers:
        block.attention.register_forward_hook(wait)
        block.mlp.register_forward_hook(wait)
    return recipe


def trading_on_device(setup: Setup) -> Recipe:
    return on_device(setup, trading)


def skewed(setup: Setup) -> Recipe:
    recipe = probed(setup)
    for block in recipe.model.layers:
        block.mlp.router.bias[0] = 0.05
    return recipe
