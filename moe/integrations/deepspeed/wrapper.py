"""What stock's wrappers for ZeRO, fp16 and bf16 add to an optimizer. The script's own object gains it in place."""

from typing import Any, NoReturn

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler

from nonuniform.errors import InputError

SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class NotServedError(InputError, AttributeError):
    """An `AttributeError` too, so that `hasattr` and `getattr` with a default still work."""


class Wrapper:
    """A mixin for the optimizer's class."""

    param_groups: list[dict[str, Any]]
    loss_scaler: Any
    optimizer: torch.optim.Optimizer
    """The same optimizer without the mixin. Scripts unwrap in a loop, which would never end on the object itself."""

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler.cur_scale = scale

    cur_scale = loss_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    def get_lr(self) -> float:
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def __getattr__(self, name: str) -> NoReturn:
        raise NotServedError(
            f"optimizer.{name} is not supported: the job holds the gradients and the optimizer's state, "
            "so use the engine's methods and deepspeed.utils.safe_*"
        )


def is_wrapped(engine: DeepSpeedEngine) -> bool:
    """Whether stock would wrap the optimizer."""
    return engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled()


def skips_overflow(engine: DeepSpeedEngine, check_bf16: bool) -> bool:
    """Whether stock skips a step that is not finite. `check_bf16` is the config's `bf16.check_grad_overflow`."""
    return check_bf16 if engine.bfloat16_enabled() and engine.zero_optimization() else is_wrapped(engine)


def loss_scale(engine: DeepSpeedEngine) -> float:
    return engine.optimizer.loss_scale if engine.fp16_enabled() else 1.0


def wrap(engine: DeepSpeedEngine) -> None:
    """Give the engine's optimizer the mixin, and DeepSpeed's own loss scaler."""
    optimizer, kind = engine.optimizer, type(engine.optimizer)
    dtype, _ = engine.get_data_types()
    scaler = CreateLossScaler(dtype, engine.loss_scale(), engine.dynamic_loss_scale(), engine.dynamic_loss_scale_args())
    scaler.raise_error_at_min_scale = engine.zero_optimization()  # Stock's other wrappers stay at the minimum.
    optimizer.loss_scaler = scaler
    inner = object.__new__(kind)
    inner.__dict__ = optimizer.__dict__
    optimizer.__class__ = type(kind.__name__, (Wrapper, kind), {"optimizer": inner})
