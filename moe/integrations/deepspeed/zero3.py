"""ZeRO-3: a script calls its model whenever it likes, but the job fetches layers only inside a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.usual_loop import UsualLoop
from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.state.fetched import FetchedWeight
from nonuniform.state.layers import find_layers
from nonuniform.state.sharded import WEIGHT

_NOT_HERE = (
    "under ZeRO-3, {} has values only in a forward of the model or of one of its modules; use it inside "
    "`with deepspeed.zero.GatheredParameters(...)`, on all ranks"
)


@contextmanager
def gathered(driver: LoopDriver, weights: Sequence[FetchedWeight], what: str) -> Iterator[None]:
    """A block in which those of the `weights` that are hidden have their values. All ranks enter it together."""
    job = driver.job

    def gather(mesh: Mesh) -> list[Tensor]:
        found = []
        for weight in weights:
            pieces = weight.pieces
            whole = pieces.gather(pieces.fields[WEIGHT], job.plan.owners[pieces.shard_name], mesh.world)
            found.append(whole if weight.is_ordinary else whole[weight.shard.ids])
        return found

    if driver.arriving:
        values = [weight.values.new_zeros(()).expand_as(weight.values) for weight in weights]
    else:
        values = driver.together(what, gather)

    hidden = [weight for weight in weights if not weight.is_shown]
    for weight, own in zip(weights, values, strict=True):
        weight.show(own)
    try:
        yield
    finally:
        for weight in hidden:
            weight.hide()


class Forwards:
    """Wraps the forward of every module that has weights.

    In a step, the job fetches each layer ahead of its use. Anywhere else, as in an evaluation or in a step that is
    interrupted, a layer is gathered at its first use in a transaction of its own. So a failure repeats no part of such
    a forward, which may have added to a cache.
    """

    def __init__(self, model: nn.Module, driver: LoopDriver, loop: UsualLoop) -> None:
        self._driver, self._loop, self._fetcher = driver, loop, driver.job.state.fetcher
        self.is_inside = False
        """Whether the script's own call of a module is under way."""
        self._gathered = ExitStack()
        for layer in self._fetcher.layers:
            self._watch([weight for weight in layer if weight.is_ordinary])
            for shard in dict.fromkeys(weight.shard for weight in layer if not weight.is_ordinary):
                self._watch([weight for weight in layer if weight.shard is shard])
        layers = set(find_layers(model))
        for module in _outside_experts(model):
            if next(module.parameters(), None) is not None and type(module).forward is not nn.Module.forward:
                module.forward = self._wrapped(module.forward, module in layers)  # type: ignore[method-assign]

    def _watch(self, weights: list[FetchedWeight]) -> None:
        for weight in weights:
            use = partial(self._use, weights, weight.tensor.before_use)
            weight.tensor.before_use = weight.shard.await_arrival = use

    def _use(self, weights: list[FetchedWeight], in_step: Callable[[], None]) -> None:
        name = weights[0].tensor.name
        if self._fetcher.is_open and (self.is_inside or self._driver.unwinding):
            in_step()
        elif not all(weight.is_shown for weight in weights):
            if not self.is_inside:
                raise InputError(_NOT_HERE.format(f"the layer of {name}"))
            self._gathered.enter_context(gathered(self._driver, weights, f"a forward of {name[-48:]}"))

    def _wrapped(self, forward: Callable[..., Any], is_layer: bool) -> Callable[..., Any]:
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            is_outermost = not (self.is_inside or self._driver.unwinding)
            self.is_inside |= is_outermost
            try:
                if is_outermost:
                    return self._loop.fetching_forward(partial(forward, *args, **kwargs))
                return forward(*args, **kwargs)
            finally:
                if is_outermost or is_layer:
                    self._gathered.close()
                self.is_inside &= not is_outermost

        return run


def _outside_experts(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, AdoptedExperts):
        yield module
        for child in module.children():
            yield from _outside_experts(child)
