"""What a stock checkpoint says of where its run had got to, in the form of `position.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine

from moe.integrations.deepspeed.from_stock import OTHER_GROUPS, NoOptimizerState, StockOptimizer
from moe.integrations.deepspeed.position import COUNTERS, capture
from moe.integrations.deepspeed.stepper import Stepper
from moe.integrations.deepspeed.stock_files import UNSCALED_IN_STOCK, StockWeights, some
from moe.integrations.deepspeed.stock_layout import StockLayout
from moe.integrations.deepspeed.stock_zero3 import Zero3Weights
from moe.integrations.deepspeed.wrapper import SCALER_STATE
from moe.integrations.saved import STOCK_ONLY
from nonuniform.errors import InputError
from nonuniform.state.model import Source
from nonuniform.state.plain import to_plain
from nonuniform.state.sharded import MASTER

# The lists in the state of torch's schedulers that have an item for each parameter group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class StockCheckpoint:
    """Making it checks the whole checkpoint, and changes nothing in the job."""

    def __init__(
        self,
        folder: Path,
        weights: StockWeights | Zero3Weights,
        engine: DeepSpeedEngine,
        stepper: Stepper,
        parts: set[str],
    ) -> None:
        """`parts` are those that the script asked for. As in stock, master weights come with any of them."""
        self._engine, self._stepper, self._fields = engine, stepper, weights.fields
        self._scheduler = self._fields.get("lr_scheduler")
        self.source: Source = weights
        self.position: dict[str, Any] = {"counters": {n: self._fields[n] for n in COUNTERS if n in self._fields}}
        self.warnings: list[str] = []
        """Of what does not come over."""
        if "optimizer" in parts:
            try:
                self._take_optimizer(StockOptimizer(folder, self._fields, engine.stock_layout, weights))
            except NoOptimizerState:
                self.warnings.append("it has no optimizer state, so the optimizer starts afresh")
        elif parts and any(MASTER in tensor.fields for _, tensor in stepper.driver.job.state.model_tensors()):
            try:
                self.source = StockOptimizer(folder, self._fields, engine.stock_layout, weights)
            except (NoOptimizerState, InputError):
                self.warnings.append("its master weights cannot be read, so the model's own weights take their place")
        if "scheduler" in parts and self._scheduler is not None:
            self._take_scheduler(self._scheduler)

    def _take_optimizer(self, saved: StockOptimizer) -> None:
        self.source = saved
        lacking = saved.take_moments(self._stepper.driver.job.state)
        if trained := [name for name in lacking if name in self._engine.stock_layout.trained]:
            self.warnings.append(f"it lacks moments of {some(trained)}, which start at zero")
        self._take_steps(saved, lacking)
        self._take_scaler(saved)
        if saved.settings:
            self._take_groups(saved)
        clip = self._engine.gradient_clipping()
        if (theirs := saved.wrapper.get("clip_grad", clip)) != clip:
            self.warnings.append(f"its gradient_clipping is {theirs}, which stock would keep; here {clip} applies")

    def _take_steps(self, saved: StockOptimizer, lacking: Sequence[str]) -> None:
        steps = {name: max(found) for name, found in saved.steps.items()}
        applied = self._fields.get("global_steps", 0) - self._fields.get("skipped_steps", 0)
        updates = max(steps.values(), default=applied if saved.has_moments else 0)
        steps = dict.fromkeys(lacking, 0) | steps
        self.position["updates"] = updates
        self.position["missed"] = {name: updates - step for name, step in steps.items() if step != updates}
        if uneven := [name for name, found in saved.steps.items() if len(found) > 1]:
            self.warnings.append(f"its experts had different numbers of updates in {some(uneven)}; all get the highest")

    def _take_scaler(self, saved: StockOptimizer) -> None:
        if saved.wrapper.get("cur_scale", 1) != 1 and STOCK_ONLY in self._fields:
            self.warnings.append(UNSCALED_IN_STOCK)
        if not self._engine.fp16_enabled():
            return
        own = self._engine.optimizer.loss_scaler
        values = vars(saved.wrapper["loss_scaler"]) if "loss_scaler" in saved.wrapper else saved.wrapper
        if saved.wrapper.get("dynamic_loss_scale", False) != own.dynamic:
            self.warnings.append("it has no loss scale of the config's kind, static or dynamic, so that starts afresh")
        elif own.dynamic:
            self.position["scaler"] = {key: values.get(key, getattr(own, key)) for key in SCALER_STATE}

    def _take_groups(self, saved: StockOptimizer) -> None:
        """Only the keys that the script's groups have too: stock may have run another kernel, with other keys."""
        matched = _match_groups(saved, self._engine.stock_layout)
        own = capture(self._engine, self._stepper.rule)["groups"]
        self.position["groups"] = [
            {key: to_plain(value) for key, value in saved.settings[index].items() if key in (*group, "initial_lr")}
            for index, group in zip(matched, own, strict=False)
        ]
        self._scheduler = _regrouped(self._scheduler, matched, len(saved.settings))

    def _take_scheduler(self, state: Mapping[str, Any]) -> None:
        kept = self.position["scheduler"] = {}
        for key, value in state.items():
            try:
                kept[key] = to_plain(value)
            except TypeError as error:
                self.warnings.append(f"its scheduler's {key} stays as the script made it: {error}")


def _match_groups(saved: StockOptimizer, layout: StockLayout) -> list[int]:
    """For each of the script's groups, a saved group that had its parameters.

    DeepSpeed splits groups of experts by their `ep_size` and their size on a rank, so their number may differ.
    """
    matched = []
    for index, group in enumerate(layout.groups):
        found = sorted({saved.group_of[slot.tensor] for slot in group if slot.tensor in saved.group_of})
        if not found and len(layout.groups) == len(saved.settings):
            found = [index]
        settings = [_numbers(saved.settings[each]) for each in found]
        if not found or any(each != settings[0] for each in settings):
            raise saved.misfit(OTHER_GROUPS)
        matched.append(found[0])
    return matched


def _numbers(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", "name", "moe")}


def _regrouped(state: Any, matched: Sequence[int], saved_groups: int) -> Any:
    """The scheduler's state, with an item for each of the script's groups where it had one for each saved group."""
    if isinstance(state, list):
        return [_regrouped(item, matched, saved_groups) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: [value[index] for index in matched]
        if key in _PER_GROUP and isinstance(value, list) and len(value) == saved_groups
        else _regrouped(value, matched, saved_groups)
        for key, value in state.items()
    }
