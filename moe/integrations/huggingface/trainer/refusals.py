"""What the Trainer cannot do as stock does."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock

from nonuniform.errors import InputError
from nonuniform.launcher.script_group import ScriptGroup

# An argument, the values that are served, and why the others are not.
ARGUMENTS: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_cpu": ((False,), "it makes transformers ignore the DeepSpeed config; hide the GPUs instead"),
    "auto_find_batch_size": ((False,), "it starts training over with a new engine"),
    "torch_compile": ((False,), "the engine is not compiled"),
    "fp16_full_eval": ((False,), "the job's weights keep the type that they train in"),
    "bf16_full_eval": ((False,), "the job's weights keep the type that they train in"),
    "enable_jit_checkpoint": ((False,), "SIGTERM drains a rank"),
    "save_on_each_node": ((False,), "all hosts must share the checkpoints"),
    "push_to_hub": ((False,), "uploads would end with rank 0; call trainer.push_to_hub() after training"),
    "ignore_data_skip": ((False,), "a rank that rejoins finds its place by skipping"),
    "eval_use_gather_object": ((False,), "predictions are gathered as tensors"),
    "parallelism_config": ((None,), "only data and expert parallelism are supported"),
    "dataloader_in_order": ((True,), "all ranks must see the batches in one order"),
    "train_sampling_strategy": (("random", "sequential", "group_by_length"), "its sampler deals to fixed ranks"),
    "accelerator_config.split_batches": ((False,), "set the batch size per device instead"),
    "accelerator_config.dispatch_batches": ((None,), "every rank reads the data itself"),
    "accelerator_config.even_batches": ((True,), "every rank must have a micro-batch in each round"),
    "accelerator_config.use_seedable_sampler": ((True,), "a rank that rejoins must find the same order"),
}
FINAL_METHODS = ("training_step", "get_batch_samples", "_run_epoch", "_inner_training_loop")
"""A subclass's version would expect one backward pass for each call, on this rank's own data."""
_COLLECTIVE = (
    "compute_loss, prediction_step or the model calls a collective, such as accelerator.gather, but the ranks "
    "run different numbers of micro-batches once one is lost; move the call to a callback or to compute_metrics"
)


def check_arguments(args: Any) -> None:
    if getattr(args, "deepspeed_plugin", None) is None:
        raise InputError("this Trainer needs TrainingArguments(deepspeed=...); an empty ZeRO stage 0 config will do")
    for name, (served, reason) in ARGUMENTS.items():
        if (value := functools.reduce(getattr, name.split("."), args)) not in served:
            raise InputError(f"TrainingArguments.{name}={value!r} is not supported: {reason}")
    if args.batch_eval_metrics and "inputs" in args.include_for_metrics:
        raise InputError('batch_eval_metrics with "inputs" in include_for_metrics is not supported; leave one out')


def check_subclass(subclass: type, ours: type) -> None:
    """Also those of its other bases that come between ours and transformers'."""
    for base in (base for base in subclass.__mro__ if base not in ours.__mro__):
        for name in (name for name in FINAL_METHODS if name in vars(base)):
            raise InputError(f"{base.__name__} overrides {name}, which is not supported; override compute_loss instead")
        loop = vars(base).get("evaluation_loop")
        if loop is not None and "evaluation_loop" not in inspect.unwrap(loop).__code__.co_names:
            raise InputError(f"{base.__name__} overrides evaluation_loop without calling it, and so would miss samples")


@contextmanager
def no_collectives() -> Iterator[None]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(_COLLECTIVE)

    with mock.patch.object(ScriptGroup, "_parts", refuse):
        yield
