"""DeepSpeed's usual loop: `engine(x)`, `engine.backward(loss)` and `engine.step()`, and the experts' part in it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.gradients import Gradients
from moe.integrations.deepspeed.notices import EARLY_EVALUATION, OWN_LOADER
from moe.integrations.deepspeed.position import fingerprints
from moe.integrations.deepspeed.round_trips import through_group, through_own_experts
from moe.integrations.deepspeed.safe_access import SafeAccess
from moe.integrations.deepspeed.samplers import place_in_own_data
from moe.integrations.deepspeed.stepper import Stepper, weighted
from moe.integrations.deepspeed.wrapper import loss_scale
from nonuniform.errors import InputError, Interrupted
from nonuniform.partition.layout import Floats
from nonuniform.runtime.step import Step

_BARE_BACKWARD = "loss.backward() is not supported; call engine.backward(loss), which weighs each rank's samples"
_PLACE = "own_data"


class UsualLoop:
    """The script computes the loss between our calls, so a forward can be redone, but a step can only be skipped."""

    def __init__(self, engine: DeepSpeedEngine, stepper: Stepper) -> None:
        self._engine, self._stepper = engine, stepper
        self._driver, self._job = stepper.driver, stepper.driver.job
        self.gradients = Gradients(self._driver, stepper.rule, stepper.reductions)
        self.access = SafeAccess(self._driver, stepper.rule, self.gradients)
        self.weights: list[float] = []
        """This rank's samples in each backward pass of the open step."""
        self._arrivals = 0
        """How many gradients those passes have given."""
        self._forwards = 0
        """How many have got to their end."""
        self._redoing = False
        self._fetches = engine.zero_optimization_partition_weights()
        """Whether every forward needs other ranks for its weights, and so goes through `fetching_forward`."""
        self._ran_in: Step | None = None
        self.access.sets_at_once = lambda: self._fetches and not self.has_run
        layers = sum(isinstance(module, AdoptedExperts) for module in engine.module.modules())
        dense = (m for m in engine.module.modules() if isinstance(m, nn.Linear))
        self._dense_work = sum(module.weight.numel() for module in dense) // max(layers, 1)

    @property
    def has_run(self) -> bool:
        """Whether the open step has fetched weights for a forward."""
        return self._ran_in is not None and self._ran_in is self._driver.step

    def open(self) -> bool:
        """Make sure that a step is open. Returns False if the job was rolled back on the way."""
        driver, engine = self._driver, self._engine
        if driver.is_open:
            return True
        self.forget()
        self._compare_places()
        stayed = self._stepper.invite(settle=True)
        driver.open(fingerprints(self._stepper.record()), repeatable=False)
        if (step := driver.step) is not None:
            # As in stock, a rank's own gradient is that of its mean loss, so that a wider pass does not overflow.
            speeds = step.plan.speeds
            ranks = engine.world_size if engine.training_dataloader is None else speeds.sum() / speeds.max()
            step.gradient_scale = loss_scale(engine) * float(ranks) / engine.train_batch_size()
            step.may_overflow = engine.fp16_enabled()
        return stayed

    def forget(self) -> None:
        """Drop what is known of the last step's passes."""
        self.gradients.forget()
        self.access.forget()
        self.weights, self._arrivals, self._ran_in = [], 0, None

    def speeds(self) -> Floats:
        """[world], in the open step. Any will do in one that is interrupted."""
        self.open()
        step = self._driver.step
        return np.ones(self._engine.world_size) if step is None else step.plan.speeds

    def before_forward(self, *_: Any) -> None:
        driver = self._driver
        if driver.unwinding:
            return
        if self._trains():
            self.open()
            with driver.attempt():
                if (step := driver.step) is not None:
                    step.micro_batch(range(0), last=False)  # Only `step()` says which backward was the last.
                    self._stepper.idle = step.plan.speeds[self._job.rank] == 0
        elif driver.arriving:
            driver.warn_once(EARLY_EVALUATION.format(self._job.rank))
        elif not driver.is_open and not self._stepper.is_local:
            self.access.forget()
            while self._job.idle_ranks:
                driver.move()

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """If a failure has interrupted the open step on any rank, all of them run the forward again."""
        self._forwards += 1
        if not self._waits_for_peers() or self._driver.stands("a forward"):
            return output
        return self._redo(lambda: module.forward(*args, **kwargs))

    def fetching_forward(self, run: Callable[[], Any]) -> Any:
        """Under ZeRO-3: the script's call of the model or of any of its modules, which a failure may cut short."""
        driver = self._driver
        if self._trains():
            self.open()
        if driver.is_open:
            if (step := driver.step) is not None:
                self._ran_in = step
                self._job.state.fetcher.resume()  # The gradients may have been summed already.
                try:
                    output = run()
                except Exception as error:
                    if not driver.excuses(error):
                        raise
            if driver.stands("a forward"):
                return output
        with torch.no_grad():  # No backward will follow, and a graph would keep all layers' weights.
            return self._redo(run)

    def _redo(self, run: Callable[[], Any]) -> Any:
        self._redoing = True
        try:
            return run()
        finally:
            self._redoing = False

    def forward(self, args: Any, kwargs: Any) -> Any:
        """Call the model. If junk from a failure makes it raise, it is run again like any interrupted forward."""
        module, forwards = self._engine.module, self._forwards
        try:
            return module(*args, **kwargs)
        except Exception as error:
            if self._forwards > forwards or not self._waits_for_peers() or not self._driver.excuses(error):
                raise
        return self.after_forward(module, args, kwargs, None)

    def _waits_for_peers(self) -> bool:
        """Whether this is a forward of the open step that needs other ranks for their experts alone."""
        driver = self._driver
        return driver.is_open and not (driver.unwinding or self._stepper.is_local or self._fetches)

    def round_trip(self, experts: AdoptedExperts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden], by `choices` and `weights` [tokens, k]."""

        def through(step: Step) -> Tensor:
            idle = self._stepper.idle and torch.is_grad_enabled()
            step.mesh.meter.work += len(tokens) * self._dense_work
            return through_group(step, experts, tokens, torch.full_like(choices, -1) if idle else choices, weights)

        driver, local = self._driver, self._stepper.is_local
        if not driver.unwinding and self._trains():
            self.open()  # The script may have called a part of the model rather than the whole.
        if driver.is_open and (torch.is_grad_enabled() or not local):
            try:
                if (step := driver.step) is not None:
                    with step.mesh.excusing_junk():
                        output = through(step)
                    self._stepper.reductions.watch(experts, output)
                    return output
            except Interrupted:
                pass
            if driver.unwinding or (self._fetches and not self._redoing):
                raise Interrupted
        if local and len(experts.ids) == experts.count:
            return through_own_experts(experts, tokens, choices, weights)
        nothing = tokens * 0 * weights[:, :1].to(tokens.dtype)  # It keeps the script's graph connected.
        if local or driver.arriving or (driver.is_open and not self._redoing):
            return nothing
        return nothing + driver.interlude("an evaluation", through, moving=True)

    def backward(self, loss: Tensor, retain_graph: bool, boundary: bool) -> None:
        """`loss` is the mean over this rank's micro-batch. At a `boundary`, stock sums the gradients over the ranks."""
        driver, engine = self._driver, self._engine
        if not self.open():
            self._job.abort()  # The forward had the weights from before the rollback.
        self._refuse_bare_backward()
        weight = 0 if (step := driver.step) is None else self._weight(step)
        self.weights.append(weight)
        if engine.training_dataloader is not None:
            engine.training_dataloader.settle()
        with driver.attempt():
            if step is not None:
                self._stepper.reductions.compare_passes()
                self.access.return_gradients(step)
            self.gradients.before_backward()
            self.access.forget()
            if step is not None:
                total = weighted(loss, weight)
                step.sums.nan_to_num_(0, 0, 0)  # If the script has not discarded that batch, the gradient tells.
                step.backward(total.detach(), 0)
                with self._stepper.reductions.in_backward():
                    (total * step.gradient_scale).backward(retain_graph=retain_graph)
                self._arrivals = step.arrivals
                if boundary:
                    self.gradients.sum(step, loss_scale(engine) / self._samples(step))
        if engine.zero_optimization_stage() < (1 if boundary else 2):
            is_own = self._stepper.is_local and not boundary
            is_real = driver.step is not None if is_own else driver.stands("a backward")
            self.gradients.show(step if is_real else None)

    def step(self) -> Step | None:
        """Close the step. None if it was interrupted, and so on every survivor."""
        self._refuse_bare_backward()
        if not self.weights:
            raise InputError("engine.step() has no gradients to apply; call engine.backward(loss), not loss.backward()")
        # Like stock, divide by gradient_accumulation_steps however many passes there were.
        count = self._engine.gradient_accumulation_steps() * sum(self.weights) / len(self.weights)
        with self._driver.attempt():
            if (step := self._driver.step) is not None:
                step.backward(torch.zeros((), device=self._job.device), count)
                self.gradients.before_update(step)
                self.access.return_gradients(step)
                self.access.before_update(step)
                if self.gradients.changed:
                    step.sums.nan_to_num_(0, 0, 0)
                if self._deals_own_samples() and not step.plan.speeds[: self._engine.world_size].all():
                    self._driver.warn_once(OWN_LOADER, leader_only=True)
        self.forget()
        step = self._stepper.close()
        self.access.after_step()
        if step is None:
            # Recover now, so that the script sees whole weights and, after a rollback, the right step.
            self._stepper.publish()
        return step

    def _trains(self) -> bool:
        """Whether this forward opens a step. One rank may validate alone without `no_grad`, where it needs no other."""
        needs_none = self._stepper.is_local and not self._fetches
        alone = needs_none and not self._engine.module.training and not self._driver.arriving
        return torch.is_grad_enabled() and not alone

    def _refuse_bare_backward(self) -> None:
        if (step := self._driver.step) is not None and step.arrivals > self._arrivals:
            raise InputError(_BARE_BACKWARD)

    def _compare_places(self) -> None:
        """A newcomer whose own sampler is not where the others' are would repeat some samples and leave out others."""
        own = place_in_own_data() if self._engine.training_dataloader is None else None
        theirs = self._job.extra.get(_PLACE)
        if self._driver.arriving and own and theirs and own != theirs:
            self._driver.leave(
                f"its own DistributedSampler is at batch {own[1]} of epoch {own[0]}, and the others are at batch "
                f"{theirs[1]} of epoch {theirs[0]}; pass training_data to initialize, or have the script skip ahead to "
                "engine.global_steps"
            )
        self._job.extra[_PLACE] = own

    def _deals_own_samples(self) -> bool:
        return getattr(self._engine.training_dataloader, "weight", None) is None

    def _weight(self, step: Step) -> float:
        """A rank without speed may not have the weights."""
        engine = self._engine
        if step.plan.speeds[self._job.rank] == 0:
            return 0
        return (
            engine.train_micro_batch_size_per_gpu() if self._deals_own_samples() else engine.training_dataloader.weight
        )

    def _samples(self, step: Step) -> int:
        """Those of the whole step."""
        engine = self._engine
        if not self._deals_own_samples():
            return engine.train_batch_size()
        ranks = int(np.count_nonzero(step.plan.speeds))
        return ranks * engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps()
