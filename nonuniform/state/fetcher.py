"""FSDP during a step: each layer is fetched from its owners, used, and dropped, and its gradient goes back to them.

What is launched, and when, follows only from the order in which the model's layers run. So all ranks that compute with
a chunk launch alike, each inside the same action of a pipeline. See docs/fsdp.md.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nonuniform.comm.mesh import Mesh
from nonuniform.copies import to_device
from nonuniform.errors import InputError
from nonuniform.partition.pieces import UNLAYERED, Mode
from nonuniform.partition.placement import ranks_in
from nonuniform.partition.plan import Plan
from nonuniform.partition.units import UnitSet
from nonuniform.state.checksums import sketch
from nonuniform.state.fetched import FetchedWeight
from nonuniform.state.layers import find_layers, layer_methods
from nonuniform.state.pieces import Pieces
from nonuniform.state.sharded import WEIGHT, Shard, ShardedTensor
from nonuniform.state.spans import Load, Reduction, Spans, start_fetch
from nonuniform.torch_private import backward_priority, is_in_backward, map_tensors

_OUT_OF_STEP = (
    "with parallel.fsdp all ranks must run the same layers in the same order, and as many passes, with backward if any "
    "rank does; run empty passes too, and set `fsdp_layer = True` on a module whose parts run on some ranks only"
)


class _Layer:
    """Weights that are fetched together."""

    def __init__(self, name: str, chunk: "_Chunk", weights: list[FetchedWeight]) -> None:
        self.name, self.chunk, self.weights = name, chunk, weights
        self.trained = [weight for weight in weights if weight.tensor.trainable]
        self.before: _Layer | None = None
        self.after: _Layer | None = None
        """Its neighbours in the chunk, one of which is fetched while it runs."""
        self.spans: dict[FetchedWeight, tuple[Spans, Spans]] = {}
        """Of each weight, and of its gradient."""
        self.running = 0
        """Its forward and backward calls that are under way."""
        self.is_pinned = False
        """Whether it has been used outside those calls. It then stays until the passes end, with its gradient."""


class _Chunk:
    """The layers of one chunk of the pipeline. All that steers a launch is kept here, apart from the other chunks."""

    def __init__(self, pieces: Pieces, sets: list[str]) -> None:
        self.pieces, self.sets = pieces, sets
        self.layers: list[_Layer] = []
        self.here: dict[_Layer, Callable[[], object]] = {}
        """The layers that have memory, the latest used last, each with the wait for its values."""
        self.neighbours: tuple[int, int] | None = None
        """The ranks before and after this one among those that compute with the chunk, if it is one of several."""
        self.history = 0
        """A digest of this attempt's launches."""


class Fetcher:
    """It wraps the methods of the model's layers. Without FSDP it has none, and does nothing."""

    def __init__(
        self,
        model: nn.Module,
        shards: Mapping[Shard, UnitSet],
        pieces: Sequence[Pieces],
        mode: Mode,
        device: torch.device,
    ) -> None:
        """`shards` are all of the model's."""
        self._keeps_weights, self._device = mode == "gradients", device
        self._chunks = {
            own.chunk: _Chunk(own, [units.name for units in shards.values() if units.chunks == (own.chunk,)])
            for own in pieces
        }
        self.weights: dict[ShardedTensor, FetchedWeight] = {}
        self._add_layers(model, shards)
        self._layers = [layer for chunk in self._chunks.values() for layer in chunk.layers]
        self.on_gradient: Callable[[ShardedTensor], None] = lambda tensor: None
        self._anchor = torch.empty(0, device=device, requires_grad=True) if pieces else None
        self._arranged: Plan | None = None
        self._trusted: Mesh | None = None
        """The generation in which the ranks have been seen to launch alike for a whole step."""
        self._is_open = False
        self.reduces_itself = True
        """If not, the caller must `reduce` the layers. Only where the weights stay; any layers may then run."""
        self.is_outdated = False
        """Set it on all ranks after writing to the pieces, so that weights which stay are fetched again."""
        self._reduction: Reduction | None = None
        self._comparisons: list[Callable[[], Tensor]] = []
        self._sketches: dict[ShardedTensor, Tensor] | None = None
        self.own_norms: list[Tensor] = []
        """Of this rank's own gradients, as it has sent them in this attempt."""

    @property
    def goes_stale(self) -> bool:
        """Whether the model has weights between steps, which only the next attempt brings up to date."""
        return self._keeps_weights and bool(self.weights)

    @property
    def is_open(self) -> bool:
        """Whether an attempt's passes are under way, so that a use of a weight fetches it."""
        return self._is_open

    @cached_property
    def layers(self) -> list[list[FetchedWeight]]:
        """The weights that are fetched together, in the model's order."""
        return [layer.weights for layer in self._layers]

    def begin(self, plan: Plan, mesh: Mesh, training: bool, sketching: bool, unchanged: bool = False) -> None:
        """Start an attempt, once the pieces that it serves are here.

        With `sketching`, it keeps `sketches`. `unchanged` says that no update has followed the last attempt.
        """
        if not self.weights:
            return
        is_current = self._keeps_weights and unchanged and plan is self._arranged and not self.is_outdated
        self.is_outdated = False
        if plan is not self._arranged:
            self._arrange(plan, mesh)
        self._mesh, self._training, self._is_open = mesh, training, True
        self._sketches, self.own_norms = {} if sketching else None, []
        for chunk in self._chunks.values():
            chunk.history = 0
        self._forget_passes()
        if self._keeps_weights and not is_current:
            for act in (self._fetch, self._show):
                for layer in (layer for chunk in self._own for layer in chunk.layers):
                    act(layer)

    def end(self) -> None:
        """The passes are over: send the gradients that are left, wait for all, and drop all layers."""
        if not self._is_open:
            return
        for chunk in self._chunks.values():
            for layer in chunk.layers:
                if (layer.is_pinned or layer.running) and self._training:
                    self._reduce(layer)
                layer.is_pinned, layer.running = False, 0
                self._hide(layer)
            self._drop(chunk, keep=())
            self._announce(chunk, "end")
            if self._trusted is self._mesh:
                self._comparisons.append(self._compare(chunk))
        self._finish_reduction()
        self._is_open = False

    def reduce(self, index: int) -> None:
        """Send the gradient of `layers[index]` to its owners. All ranks call it for the same layers in one order."""
        self._reduce(self._layers[index])

    def resume(self) -> None:
        """More passes follow `end`."""
        self._is_open = bool(self.weights)

    def check(self) -> None:
        """After `end`: raise an error unless the ranks have launched alike. Call it when the device has caught up."""
        while self._comparisons:
            self._refuse_if_unlike(self._comparisons.pop()())
        if self.weights and self._training:
            self._trusted = self._mesh

    def abandon(self) -> None:
        """Forget an aborted attempt, once its communicators are aborted."""
        self._arranged, self._trusted, self._reduction, self._is_open = None, None, None, False
        self._comparisons = []
        self._forget_passes()
        for weight in () if self._keeps_weights else self.weights.values():
            weight.arrange(weight.shard.ids)

    def start_sharing(self) -> list[Callable[[], object]]:
        """After `end`: start to send each piece's gradient from its server to its other owners. Returns the waits."""
        waits = []
        for pieces in (chunk.pieces for chunk in self._chunks.values()):
            gradients = {tensor: tensor.gradient_rows().values for tensor in pieces.cut if tensor.trainable}
            waits.append(pieces.start_sharing(self._mesh.fold, gradients))
        return waits

    def sketches(self) -> list[Tensor]:
        """After `end`: a `sketch` of each of this rank's own gradients."""
        return list((self._sketches or {}).values())

    @contextmanager
    def showing(self, values: Mapping[ShardedTensor, Tensor]) -> Iterator[None]:
        """Between steps: let some ordinary parameters have their whole `values` [units, *unit_shape]."""
        for tensor, whole in values.items():
            self.weights[tensor].hide()
            self.weights[tensor].show(whole)
        try:
            yield
        finally:
            for tensor in values if not self._keeps_weights else ():
                self.weights[tensor].hide()
            if self._keeps_weights:
                self._arranged = None  # They stay, until the next attempt puts its own in their place.

    def _forget_passes(self) -> None:
        for chunk in self._chunks.values():
            chunk.here.clear()
            for layer in chunk.layers:
                layer.is_pinned, layer.running = False, 0
                for weight in layer.trained:
                    weight.tensor.gradient = None

    def _add_layers(self, model: nn.Module, shards: Mapping[Shard, UnitSet]) -> None:
        modules = find_layers(model) if self._chunks else []
        found: dict[tuple[int, int | str], list[FetchedWeight]] = {}
        for shard, units in shards.items():
            for tensor in shard.tensors.values():
                if tensor.pieces is None:
                    continue
                self.weights[tensor] = FetchedWeight(shard, tensor.pieces, self._device)
                number = shard.name if units.layer in (None, UNLAYERED) else units.layer
                found.setdefault((units.chunks[0], number), []).append(self.weights[tensor])
        last: dict[_Chunk, _Layer] = {}
        for (index, number), weights in found.items():
            chunk = self._chunks[index]
            chunk.layers.append(layer := _Layer(weights[0].tensor.name, chunk, weights))
            for weight in weights:
                weight.tensor.before_use = weight.shard.await_arrival = partial(self._use, layer)
                weight.tensor.on_gradient = partial(self._note_gradient, layer)
            # A module that several chunks divide between them is never run as a whole.
            if isinstance(number, int) and sum(number == other for _, other in found) == 1:
                for method in layer_methods(modules[number]):
                    setattr(modules[number], method, self._wrapped(layer, getattr(modules[number], method)))
                if chunk in last:
                    layer.before, last[chunk].after = last[chunk], layer
                last[chunk] = layer

    def _arrange(self, plan: Plan, mesh: Mesh) -> None:
        """Give each weight the rows that this rank computes with in `plan`, and find its spans."""
        is_fresh = self._arranged is None
        self._arranged, rank = plan, mesh.rank
        self._own = [chunk for index, chunk in self._chunks.items() if index in plan.chunks_of(rank)]
        for chunk in self._chunks.values():
            ranks = np.flatnonzero(ranks_in((plan.computing[name] for name in chunk.sets), plan.layout.world))
            ring = np.roll(ranks, -ranks.searchsorted(rank))
            chunk.neighbours = (int(ring[-1]), int(ring[1])) if len(ring) > 1 and ring[0] == rank else None
            for layer in chunk.layers:
                for weight in layer.weights:
                    users = takers = plan.computing[weight.shard.name]
                    if self._keeps_weights and weight.is_ordinary and plan.layout.pp == 1:
                        takers = users | mesh.members  # A script may read them on any rank.
                    sizes = weight.tensor.unit_size, weight.pieces.unit_size
                    spans = chunk.pieces.router.spans
                    layer.spans[weight] = spans(takers, *sizes, either_copy=True), spans(users, *sizes)
                    if self._keeps_weights and chunk in self._own:
                        weight.keep(weight.shard.ids, move=is_fresh)
                    else:
                        weight.arrange(weight.shard.ids)

    def _wrapped(self, layer: _Layer, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(*arguments: Any, **options: Any) -> Any:
            if not (self._is_open and self.reduces_itself) or layer.running or layer.is_pinned:
                return method(*arguments, **options)
            is_recomputed = is_in_backward()
            self._enter(layer, layer.before if is_recomputed else layer.after)
            ticket = _Start.apply(self._anchor, partial(self._leave_backward, layer))
            for weight in layer.trained if ticket.grad_fn is not None else ():
                weight.tensor.last_turn = backward_priority(ticket.grad_fn) + 1
            try:
                return self._watch_outputs(layer, ticket, method(*arguments, **options))
            finally:
                self._leave(layer, needed_next=is_recomputed)

        return run

    def _watch_outputs(self, layer: _Layer, ticket: Tensor, outputs: Any) -> Any:
        """`outputs`, through which backward cannot pass without fetching the layer again."""
        storages = [weight.values.untyped_storage() for weight in layer.weights]
        found: list[Tensor] = []

        def collect(tensor: Tensor) -> Tensor:
            is_weight = tensor.layout == torch.strided and any(tensor.untyped_storage() is own for own in storages)
            found.append(tensor.clone() if is_weight else tensor)
            return tensor

        map_tensors(collect, outputs)
        if not found:
            layer.is_pinned = True  # Its results are in some object that cannot be searched.
            return outputs
        if ticket.requires_grad and (tracked := [tensor for tensor in found if tensor.requires_grad]):
            ended = iter(_End.apply(ticket, partial(self._enter_backward, layer), *tracked))
            found = [next(ended) if tensor.requires_grad else tensor for tensor in found]
        return map_tensors(lambda _: found.pop(0), outputs)

    def _enter(self, layer: _Layer, following: _Layer | None) -> None:
        """Show `layer`, and start to fetch the `following`. At a chunk's end the one before stays, as it comes next."""
        layer.running += 1
        if self._keeps_weights:
            return
        chunk = layer.chunk
        others = [each for each in chunk.here if each is not layer]
        self._drop(chunk, keep=[layer, *(others[-1:] if following is None else [following])])
        self._fetch(layer)
        if following is not None:
            self._fetch(following)
        chunk.here[layer] = chunk.here.pop(layer)
        self._show(layer)

    def _leave(self, layer: _Layer, needed_next: bool = False) -> None:
        layer.running -= 1
        self._hide(layer)
        if self._mesh.layout.chunks > 1 and not needed_next and not self._mesh.broken:
            # Another chunk may run next, so nothing stays but what is on its way.
            self._drop(layer.chunk, keep=[each for each in layer.chunk.here if each is not layer])

    def _enter_backward(self, layer: _Layer) -> None:
        if not self._is_open:
            raise InputError(f"with parallel.fsdp, backward can pass through {layer.name} only inside its step")
        self._enter(layer, layer.before)

    def _leave_backward(self, layer: _Layer) -> None:
        if layer.running == 1 and not layer.is_pinned:
            self._reduce(layer)
        self._leave(layer)

    def _use(self, layer: _Layer) -> None:
        """One of its weights is about to be read."""
        may_pin = self._is_open and self.reduces_itself
        if layer.running or (not may_pin and all(weight.is_shown for weight in layer.weights)):
            return
        if not self._is_open:
            raise InputError(
                f"with parallel.fsdp, {layer.name} has no values outside a step; "
                "read ordinary parameters inside `with job.gathered():`, or export a checkpoint"
            )
        layer.is_pinned = True
        if not (self._keeps_weights and layer.chunk in self._own):
            self._fetch(layer)
            self._show(layer)

    def _note_gradient(self, layer: _Layer, tensor: ShardedTensor) -> None:
        layer.is_pinned |= self.reduces_itself and not layer.running
        self.on_gradient(tensor)

    def _fetch(self, layer: _Layer) -> None:
        if layer in layer.chunk.here:
            return
        if layer.chunk not in self._own:
            raise InputError(f"{layer.name} is used by a chunk that does not list it; list its module there too")
        self._announce(layer.chunk, f"fetch {layer.name}")
        with self._mesh.meter.doing("communication"):
            loads = []
            for weight in layer.weights:
                spans, _ = layer.spans[weight]
                weight.allocate()
                if not (spans.local or spans.used):
                    weight.values.zero_()  # A rank with no work runs its empty passes on these.
                loads.append(Load(spans, weight.pieces.fields[WEIGHT].values, weight.values))
            layer.chunk.here[layer] = start_fetch(self._mesh.fold, loads)

    def _show(self, layer: _Layer) -> None:
        layer.chunk.here[layer]()
        for weight in layer.weights:
            weight.show()

    def _hide(self, layer: _Layer) -> None:
        for weight in () if self._keeps_weights or layer.running or layer.is_pinned else layer.weights:
            weight.hide()

    def _drop(self, chunk: _Chunk, keep: Sequence[_Layer]) -> None:
        for layer in [] if self._keeps_weights else list(chunk.here):
            if not (layer in keep or layer.running or layer.is_pinned):
                chunk.here.pop(layer)()
                for weight in layer.weights:
                    weight.free()

    def _reduce(self, layer: _Layer) -> None:
        """Send the layer's gradient to its servers. The one before has had a layer's backward to get there."""
        if not layer.trained:
            return
        self._mesh.reach("gradient")
        self._announce(layer.chunk, f"reduce {layer.name}")
        self._finish_reduction()
        with self._mesh.meter.doing("communication"):
            loads = []
            for weight in layer.trained:
                tensor = weight.tensor
                gradient, tensor.gradient = tensor.gradient_rows().values, None
                self.own_norms.append(torch.linalg.vector_norm(gradient))
                if self._sketches is not None:
                    self._sketches[tensor] = sketch(gradient) + self._sketches.get(tensor, 0)
                loads.append(Load(layer.spans[weight][1], weight.pieces.gradient_rows().values, gradient))
            self._reduction = Reduction(self._mesh.fold, loads)

    def _finish_reduction(self) -> None:
        reduction, self._reduction = self._reduction, None
        if reduction is not None:
            with self._mesh.meter.doing("communication"):
                reduction.finish()

    def _announce(self, chunk: _Chunk, launch: str) -> None:
        """Note a launch. In a generation's first step, it waits to hear that the rank before is at the same one.

        Later steps compare only at their end. If one of them hangs, its redo is a generation's first step.
        """
        chunk.history = zlib.crc32(launch.encode(), chunk.history)
        if self._trusted is not self._mesh:
            self._refuse_if_unlike(self._compare(chunk)())

    def _compare(self, chunk: _Chunk) -> Callable[[], Tensor]:
        """Start to compare the chunk's history with a neighbour's. The call that is returned gives the two."""
        histories = to_device(np.full((2, 1), chunk.history), self._device)
        if chunk.neighbours is None:
            return lambda: histories
        before, after = chunk.neighbours
        pending = self._mesh.world.start_messages([(after, histories[0])], [(before, histories[1])])
        return lambda: (pending(), histories)[1]

    def _refuse_if_unlike(self, histories: Tensor) -> None:
        mine, theirs = self._mesh.world.to_host(histories)
        if mine != theirs:
            raise InputError(_OUT_OF_STEP)


class _Start(torch.autograd.Function):
    """Made before a layer's other nodes. Backward takes the latest node first, so this one's comes after theirs."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, on_backward: Callable[[], None]) -> Tensor:
        ctx.on_backward = on_backward
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        ctx.on_backward()
        return None, None


class _End(torch.autograd.Function):
    """Made after a layer's other nodes, so that its backward comes before theirs."""

    @staticmethod
    def forward(ctx: Any, ticket: Tensor, on_backward: Callable[[], None], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward, ctx.device = on_backward, ticket.device
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.on_backward()
        return torch.empty(0, device=ctx.device), None, *gradients
