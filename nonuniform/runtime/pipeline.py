"""A model as a row of layers that stages can share out, and one rank's walk through the schedule."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nonuniform.comm.boundary import Boundaries
from nonuniform.comm.mesh import Mesh
from nonuniform.comm.tokens import MicroBatch
from nonuniform.config.schema import Parallel
from nonuniform.errors import InputError
from nonuniform.partition.schedule import Action, cut_layers, schedule
from nonuniform.partition.stages import chunk_stages
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.step_planner import StepPlan

Loss = tuple[Tensor, float | Tensor]
"""The sum of a rank's terms in a pass, and their number."""
Forward = Callable[[MicroBatch, range, Any], Tensor | Loss]
"""See `Step.run_pipeline`."""


class Pipeline:
    """Tells a `Job` where its model can be cut into stages. See docs/pipelines.md.

    Args:
        layers: The model's modules, in the order of forward. Each includes all weights that it uses, so a tied weight
            is in several.
        seq_len: The tokens of each sample.
        width: The hidden state between two layers is [this rank's tokens, width].
        dtype: The type of that hidden state.
        costs: Each layer's time, in any unit. By default all take equally long.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        seq_len: int,
        width: int,
        dtype: torch.dtype = torch.float32,
        costs: Sequence[float] | None = None,
    ) -> None:
        self.layers = list(layers)
        self.seq_len, self.width, self.dtype = seq_len, width, dtype
        self.costs = [1.0] * len(self.layers) if costs is None else list(costs)
        if not self.layers or not all(isinstance(layer, nn.Module) for layer in self.layers):
            raise InputError("a Pipeline's layers must be one or more modules; group several with nn.ModuleList")
        if not all(isinstance(size, int) and size > 0 for size in (seq_len, width)):
            raise InputError(f"a Pipeline's seq_len and width must be positive integers, not {seq_len} and {width}")
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InputError(f"a Pipeline's dtype must be a floating-point type of torch's, not {dtype!r}")
        if len(self.costs) != len(self.layers) or not all(0 <= cost < math.inf for cost in self.costs):
            raise InputError(f"a Pipeline's costs must be {len(self.layers)} numbers from 0 up, one for each layer")

    def cut(self, chunks: int) -> list[range]:
        """The positions in `layers` of each chunk's layers.

        Args:
            chunks: `parallel.pp` times `parallel.interleave`.
        """
        return cut_layers(self.costs, chunks)


def cut_for(pipeline: Pipeline | None, model: nn.Module, parallel: Parallel) -> list[list[nn.Module]] | None:
    """The modules of each chunk, or None if the job has one stage."""
    weights = set(model.parameters())
    for position, layer in enumerate([] if pipeline is None else pipeline.layers):
        if not weights.issuperset(layer.parameters()):
            raise InputError(
                f"layer {position} of the Pipeline has weights that are not the model's, and would not be trained; "
                "make it a part of the model that the Job gets"
            )
    if parallel.pp == 1:
        return None
    if pipeline is None:
        raise InputError(
            f"parallel.pp is {parallel.pp}, but the job does not know the model's layers; "
            "pass Job(pipeline=Pipeline(...)) and use step.run_pipeline, or set parallel.pp to 1"
        )
    return [[pipeline.layers[layer] for layer in run] for run in pipeline.cut(parallel.pp * parallel.interleave)]


class Chunks(NamedTuple):
    """A job's pipeline, as it has been cut."""

    pipeline: Pipeline
    layers: list[range]
    first_trained: int
    """The chunks before it have only frozen weights, so backward ends here."""

    @classmethod
    def of(cls, pipeline: Pipeline, chunks: int, sets: Sequence[UnitSet]) -> "Chunks":
        trained = (min(each.chunks) for each in sets if each.gradient_bytes)
        return cls(pipeline, pipeline.cut(chunks), min(trained, default=chunks))


class _Held(NamedTuple):
    """What a chunk's forward leaves for its backward."""

    end: Tensor | GradientEdge | None
    """The loss, or the output's place in the graph. That does not keep the output's memory."""
    gradient: list[Tensor]
    """Backward puts the gradient of the input here."""


class Walk:
    """One rank's way through the global order, in one attempt. All of its launches happen in that order."""

    def __init__(
        self, chunks: Chunks, planned: StepPlan, mesh: Mesh, forward: Forward, add_loss: Callable[..., None]
    ) -> None:
        """`add_loss` gets each `Loss` of the last chunk."""
        layout, pipeline = mesh.layout, chunks.pipeline
        team = layout.replica[mesh.rank] // layout.team_size
        stages = chunk_stages(layout, planned.plan.speeds)[team].tolist()
        self._own = tuple(chunk for chunk, stage in enumerate(stages) if stage == layout.stage[mesh.rank])
        self._boundaries = Boundaries(mesh.pipeline, stages, pipeline.seq_len, pipeline.width, pipeline.dtype)
        self._chunks, self._last_chunk = chunks, layout.chunks - 1
        self._number, self._sync, self._mesh = planned.number, planned.sync, mesh
        self._run_forward, self._add_loss = forward, add_loss
        self._inputs: dict[Action, Callable[[], Tensor]] = {}
        self._held: dict[tuple[int, int], _Held] = {}

    def run(self, batches: Sequence[MicroBatch], after_forwards: Callable[[], None]) -> None:
        """Run the team's passes. Every stage calls `after_forwards` at the place of the last forward of all."""
        mesh, sync = self._mesh, self._sync
        order = schedule(mesh.layout.pp, mesh.layout.interleave, len(batches), sync is not None)
        if sync is not None and len(batches) > 2:
            sync.pause_hooks()
        with mesh.using_pipeline():
            for action in order.concerning(self._own):
                batch = batches[action.pass_index]
                happens = not action.backward or action.chunk >= self._chunks.first_trained
                result = self._run(action, batch) if happens and action.chunk in self._own else None
                # Before the transfer: the chunk's own ranks launch its buckets inside the action.
                if batch.last and action.backward and sync is not None:
                    sync.launch_through(action.chunk)
                if self._is_passed_on(action):
                    self._pass_on(action, batch, result)
                del result
                if batch.last and not action.backward and action.chunk == self._last_chunk:
                    after_forwards()
            if self._own and batches:
                mesh.meter.end_stage()
            self._boundaries.finish()

    def _is_passed_on(self, action: Action) -> bool:
        to = action.next_chunk
        return to >= self._chunks.first_trained if action.backward else to <= self._last_chunk

    def _run(self, action: Action, batch: MicroBatch) -> Tensor | None:
        """Returns what the next chunk gets, if anything."""
        self._mesh.world.check()
        self._mesh.announce_work(self._number, batch.samples)
        batch.side_losses.chunk = action.chunk
        if action.backward:
            return self._backward(action, batch, self._is_passed_on(action))
        return self._forward(action, batch)

    def _pass_on(self, action: Action, batch: MicroBatch, result: Tensor | None) -> None:
        """Start this rank's end of the transfer that follows `action`, whose `result` it has if it ran it."""
        chunk, to = action.chunk, action.next_chunk
        follower = Action(to, action.pass_index, action.backward)
        if result is None:
            if to in self._own:
                self._inputs[follower] = self._boundaries.receive(batch, to, chunk)
        elif to in self._own:
            self._inputs[follower] = lambda: result
        else:
            self._boundaries.send(result, batch, chunk, to)

    def _forward(self, action: Action, batch: MicroBatch) -> Tensor | None:
        """Returns the next chunk's input, if there is a next chunk."""
        chunk, layers, first_trained = action.chunk, self._chunks.layers[action.chunk], self._chunks.first_trained
        self._mesh.reach("forward")
        gradient: list[Tensor] = []
        hidden = self._inputs.pop(action)() if chunk else None
        if batch.training and chunk > first_trained:
            hidden = _Input.apply(torch.empty(0, requires_grad=True), [hidden], gradient)
        result = self._run_forward(batch, layers, hidden)

        end: Tensor | GradientEdge | None
        if chunk == self._last_chunk:
            end, count = as_loss(result)
            self._add_loss(end, count)
            output = None
        else:
            output = self._as_hidden(result, batch, chunk)
            end = get_gradient_edge(output) if output.requires_grad else None
            output = output.detach()
        if batch.training and chunk >= first_trained:
            self._held[chunk, action.pass_index] = _Held(end, gradient)
        return output

    def _backward(self, action: Action, batch: MicroBatch, is_passed_on: bool) -> Tensor | None:
        """Returns the gradient of the chunk's input, if that `is_passed_on`."""
        end, gradient = self._held.pop((action.chunk, action.pass_index))
        if batch.last and self._sync is not None:
            self._sync.expect_last_backward(action.chunk)
        if isinstance(end, Tensor):
            run_backward(end, batch.side_losses.gradient_scale)
        else:
            arrived = self._inputs.pop(action)()
            if end is not None:
                torch.autograd.backward([end], [arrived])
        if not is_passed_on:
            return None
        if gradient:
            return gradient.pop()
        pipeline, rows = self._chunks.pipeline, self._boundaries.rows(batch, action.chunk)
        return torch.zeros(rows, pipeline.width, dtype=pipeline.dtype, device=batch.mesh.device)

    def _as_hidden(self, result: object, batch: MicroBatch, chunk: int) -> Tensor:
        """The receiver has sized its buffer from the plan, so any other shape or type would arrive as wrong numbers."""
        pipeline, layers = self._chunks.pipeline, self._chunks.layers[chunk]
        shape = (self._boundaries.rows(batch, chunk), pipeline.width)
        if isinstance(result, Tensor) and (result.shape, result.dtype) == (shape, pipeline.dtype):
            return result
        got = f"{tuple(result.shape)} in {result.dtype}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(
            f"the pipeline's forward returned {got} after layer {layers[-1]}; it must return the hidden state of this "
            f"rank's tokens, which by the Pipeline's seq_len, width and dtype is {shape} in {pipeline.dtype}"
        )


def run_backward(loss: Tensor, scale: float) -> None:
    if loss.requires_grad:
        (loss if scale == 1 else loss * scale).backward()


def as_loss(result: object) -> Loss:
    """What a pipeline's forward has returned for the last chunk."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor):
        return result[0], result[1]
    raise InputError(
        f"the pipeline's forward returned a {type(result).__name__} after the last layer; "
        "it must return the sum of this rank's terms of the loss, and their number"
    )


class _Input(torch.autograd.Function):
    """Starts a chunk's graph. Unlike a leaf it does not keep the input's memory, and a layer may change it in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: list[Tensor], gradient: list[Tensor]) -> Tensor:
        ctx.gradient = gradient
        return values.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.gradient.append(gradient)
        return None, None, None
