"""The Trainer's place in its run, which the job keeps for a rank that rejoins and for a rollback."""

import json
from typing import Any

from transformers.trainer_callback import ExportableState

from nonuniform.errors import InputError
from nonuniform.state.plain import from_plain, to_plain

KEY = "trainer"
"""In `Job.extra`. The place is that at the start of a step; once the step is taken, `result` has its figures."""
_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_SUMS = (
    *("current_flos", "_first_loss", "_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)


def capture(trainer: Any, epoch: int, rounds: int, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """As JSON, after so many `rounds` of the `epoch`. The `earlier` place saves converting the whole log again."""
    log = [] if earlier is None else earlier["log"]
    own_schedule = trainer.deepspeed.lr_scheduler is None
    values = {
        "state": {name: getattr(trainer.state, name) for name in _STATE},
        "sums": {name: getattr(trainer, name) for name in _SUMS},
        "loss": trainer._tr_loss.item(),
        "callbacks": [callback.state().get("attributes", {}) for callback in _stateful(trainer)],
        "scheduler": trainer.lr_scheduler.state_dict() if own_schedule else None,
        "rates": [group["lr"] for group in trainer.optimizer.param_groups],
    }
    try:
        plain = to_plain(values)
    except TypeError as error:
        raise InputError(
            f"the state of the scheduler or of a callback cannot reach a rank that rejoins: {error}"
        ) from None
    log = log + [json.dumps(entry, default=str) for entry in trainer.state.log_history[len(log) :]]
    return {"epoch": epoch, "rounds": rounds, "log": log, "values": plain, "result": None}


def restore_state(trainer: Any, place: dict[str, Any]) -> None:
    """What callbacks see as training begins."""
    vars(trainer.state).update(from_plain(place["values"])["state"])
    trainer.state.log_history = [json.loads(entry) for entry in place["log"]]


def restore_loop(trainer: Any, place: dict[str, Any]) -> None:
    """The rest, which stock's loop and its callbacks reset as training begins."""
    values = from_plain(place["values"])
    vars(trainer).update(values["sums"])
    trainer._tr_loss.fill_(values["loss"])
    for callback, attributes in zip(_stateful(trainer), values["callbacks"], strict=False):
        vars(callback).update(attributes)
    if values["scheduler"] is not None:
        trainer.lr_scheduler.load_state_dict(values["scheduler"])
        for group, rate in zip(trainer.optimizer.param_groups, values["rates"], strict=True):
            group["lr"] = rate


def _stateful(trainer: Any) -> list[Any]:
    callbacks = (each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState))
    return sorted(callbacks, key=lambda callback: type(callback).__name__)  # A resume reorders them.
