"""The methods of DeepSpeed's engine that the plug-in refuses. test_deepspeed_surface.py accounts for all the others."""

from collections.abc import Callable
from typing import Any, NoReturn

from nonuniform.errors import InputError

_REDUCING = "the job sums the gradients itself, over the ranks that are alive"
_COMPILING = "DeepCompile is not supported"
_BATCH = "the batch size cannot be set after initialize; train_batch takes a batch of any size"
_CURRICULUM = "curriculum learning and random-LTD are not supported"
_OFFLOADING = "the job keeps its state on the device, where a recovery needs it"
_LOADING = "experts have their global numbers here; use engine.load_checkpoint, or load the weights before initialize"
REFUSED = {
    "set_train_batch_size": _BATCH,
    "set_train_micro_batch_size": _BATCH,
    "set_custom_curriculum_learning_schedule": _CURRICULUM,
    "set_data_post_process_func": _CURRICULUM,
    "random_ltd_initialize": _CURRICULUM,
    "scale": "call engine.backward(loss), which scales the loss and weighs each rank's samples",
    "clip_fp32_gradients": "set gradient_clipping in the config",
    "coalesce_grad_reduction": "use engine.no_sync() or gradient_accumulation_steps",
    "print_forward_breakdown": "stock's timers do not run; the event log has each step's times",
    "get_wall_clock_timers": "stock's timers do not run; the event log has each step's times",
    "get_sequence_parallel_group": "sequence parallelism is not supported",
    "offload_states": _OFFLOADING,
    "reload_states": _OFFLOADING,
    "load_module_state_dict": _LOADING,
    "load_moe_state_dict": _LOADING,
    **dict.fromkeys(["allreduce_gradients", "allreduce_bucket", "allreduce_and_copy"], _REDUCING),
    **dict.fromkeys(["allreduce_no_retain", "buffered_allreduce_fallback", "all_gather_scalar"], _REDUCING),
    **dict.fromkeys(["sparse_allreduce", "sparse_allreduce_bucket", "sparse_allreduce_no_retain"], _REDUCING),
    "sparse_all_gather": _REDUCING,
    **dict.fromkeys(["get_autosp_backend", "get_autotp_backend", "get_deepcompile_backend"], _COMPILING),
    **dict.fromkeys(["get_deepspeed_compile_backend", "register_compile_pass", "get_compile_time"], _COMPILING),
}


def with_refusals(engine_class: type) -> Any:
    """A class decorator that replaces each refused method by an error that names it."""
    for name, reason in REFUSED.items():
        setattr(engine_class, name, refusal(f"engine.{name} is not supported: {reason}"))
    return engine_class


def refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(message)

    return refuse
