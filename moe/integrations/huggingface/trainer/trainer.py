"""Every rank runs stock's loop as if it were the only one, and the job does the work of all of stock's ranks."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.layer import MoE
from torch import Tensor
from transformers import trainer as stock

from moe.integrations.deepspeed import initialize
from moe.integrations.huggingface.trainer import place
from moe.integrations.huggingface.trainer.evaluation import Evaluation
from moe.integrations.huggingface.trainer.leader import FollowingHandler, FollowingState, Leader, follow_leader
from moe.integrations.huggingface.trainer.refusals import check_arguments, check_subclass
from moe.integrations.huggingface.trainer.rounds import Round, Rounds
from moe.integrations.huggingface.trainer.steps import Steps, without_gather
from moe.integrations.huggingface.trainer.team import Team, WentBack
from moe.integrations.huggingface.trainer.whole import WholeModel
from moe.integrations.huggingface.trainer.writes import Writes
from nonuniform.errors import InputError, JobError
from nonuniform.launcher.script_group import ScriptGroup
from nonuniform.torch_private import BatchNorm

_Stock: Any = transformers.Trainer


class Trainer(_Stock):
    """`transformers.Trainer` with `deepspeed=`, whose training, evaluation and saving outlive the loss of any rank."""

    _team: Team
    _jump: dict[str, Any] | None = None
    """The job's place, while the loop is on its way there."""
    _resume_unread = False
    current_flos: float
    _first_loss = 0.0
    """The sum of the losses of stock's rank 0 since the last log."""
    _weights_counted: int | None = None

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **named: Any) -> None:
        """The arguments are those of `transformers.Trainer`."""
        check_subclass(type(self), Trainer)
        check_arguments(args)
        if args.world_size != int(os.environ.get("WORLD_SIZE", 1)):
            raise InputError(
                "import this Trainer before making the TrainingArguments, which have counted only one rank"
            )
        super().__init__(model, args, *more, **named)
        follow_leader(self.args)
        self.callback_handler.__class__ = FollowingHandler

    # Joining the job, and finding the place in it.

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **named: Any) -> Any:
        if Leader.engine is not None:
            raise InputError("a script can call Trainer.train only once; start it again with resume_from_checkpoint")
        # The job that a late rank joins may have deleted that checkpoint.
        self._resume_unread = bool(resume_from_checkpoint) and isinstance(dist.group.WORLD, ScriptGroup)
        result = super().train(None if self._resume_unread else resume_from_checkpoint, *more, **named)
        self._writes.defer()
        return result

    def hyperparameter_search(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("hyperparameter_search is not supported: a script can train only once")

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(self.accelerator, "free_memory", lambda: None):  # It would destroy the engine.
            while True:
                try:
                    return super()._inner_training_loop(*args, **kwargs)
                except WentBack:
                    if self._steps.place is None:
                        raise
                    kwargs["resume_from_checkpoint"] = None
                    self._follow_job()

    def _init_training_state(self, max_steps: int, per_epoch: int, epochs: int, resume: Any, trial: Any) -> Any:
        """The engine is made here already, since the job may know better where to start."""
        start = super()._init_training_state(max_steps, per_epoch, epochs, resume, trial)
        if Leader.engine is None:
            self._join(max_steps, resume)
        self.state.__class__ = FollowingState
        if self._jump is None:
            return start
        place.restore_state(self, self._jump)
        return self._jump["epoch"], self._jump["rounds"]

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume: Any) -> Any:
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _join(self, max_steps: int, resume: str | None) -> None:
        built = self.model.state_dict()
        weights = self.model.num_parameters(exclude_embeddings=True) if hasattr(self.model, "num_parameters") else None
        with mock.patch.object(deepspeed, "initialize", _initialize):
            super()._prepare_for_training(max_steps, None, None)
        Leader.follow(self.deepspeed)
        self._team = team = Team(self.deepspeed, self.args.seed)
        self._steps = Steps(self, team, functools.partial(super().training_step, self.deepspeed))
        self._whole, self._writes = WholeModel(team, built), Writes(team)
        if weights is not None and (autoep := team.engine._config.expert_parallel_config).enabled:
            self._weights_counted = (
                weights - self._whole.spread_weights * (autoep.autoep_size - 1) // autoep.autoep_size
            )
        if not any(isinstance(module, MoE | BatchNorm) for module in self.model.modules()):
            team.engine._stepper._noticed = True  # Dropout and the balance loss do not depend on the layout here.
        if resume is not None and not team.driver.arriving:
            stock.deepspeed_load_checkpoint(self.deepspeed, resume, not stock._is_peft_model(self.model))
            self._load_optimizer_and_scheduler(resume)
            team.accept_step()
        elif team.job.completed or team.driver.arriving or self._resume_unread:
            self._follow_job()

    def _follow_job(self) -> None:
        team = self._team
        team.accept_step()
        self._jump = self._steps.place = team.job.extra.get(place.KEY)
        if self._jump is None:
            raise JobError("the job has gone to a state that no Trainer saved; start again with resume_from_checkpoint")
        if team.driver.arriving and self._jump["result"] is not None:
            team.driver.leave("it arrived during a rollback")

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return {} if self._jump is not None else super()._evaluate(*args, **kwargs)  # `eval_on_start` is long past.

    def _run_epoch(self, *, train_dataloader: Any, epoch: int, **kwargs: Any) -> None:
        self._rounds = self._rounds_of(train_dataloader)
        if self._jump is not None:
            place.restore_loop(self, self._jump)
            kwargs["resume_from_checkpoint"] = ""  # Stock's loop skips rounds only when it resumes.
            self._jump = None
        self._rounds_read = 0
        super()._run_epoch(train_dataloader=self._rounds, epoch=epoch, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        self._rounds.skipped = self._rounds_read = num_batches
        return self._rounds

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint or None)

    def _rounds_of(self, loader: Any) -> Rounds:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return Rounds(loader, self.args.world_size, seed, self._team.note_draw)

    # Steps. Stock's loop sees the micro-batches of rank 0, and the step is taken at the last of them.

    def get_batch_samples(self, epoch_iterator: Iterator[Round], num_batches: int, device: torch.device) -> Any:
        self._coming = list(itertools.islice(epoch_iterator, num_batches))
        self._passes = 0
        if self._coming:
            self._steps.begin(self._rounds.epoch, self._rounds_read)
        self._rounds_read += len(self._coming)
        return [one_round[0] for one_round in self._coming], None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self.is_in_train:
            raise InputError("training_step cannot be called by the script; call train")
        for part in self._coming[self._passes][1:]:
            self.current_flos += float(self.floating_point_ops(part))
            self._track_num_input_tokens(part)
        self._passes += 1
        loss, first_loss = self._steps.take(self._coming) if self._passes == len(self._coming) else (0.0, 0.0)
        self._first_loss += first_loss if math.isfinite(first_loss) else 0.0
        return torch.tensor(loss, device=self.args.device)

    def _get_grad_norm(self, *_: Any, **__: Any) -> float | None:
        return self._steps.grad_norm

    # Figures that stock sums over the ranks. Here each rank has the sum.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        with mock.patch.object(stock, "nested_gather", lambda values, *_: values):
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._globalstep_last_logged == self.state.global_step:
            self._first_loss = 0.0

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with without_gather(self):
            super()._track_num_input_tokens(inputs)

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos
        self.current_flos = 0.0

    def floating_point_ops(self, inputs: Any) -> int:
        if (weights := self._weights_counted) is None:
            return super().floating_point_ops(inputs)
        # Stock counts one rank's experts. Ours come and go.
        with mock.patch.object(self.model, "num_parameters", lambda **_: weights):
            return super().floating_point_ops(inputs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.deepspeed is None:
            raise InputError("evaluate and predict need train first, also under ZeRO-3; or set eval_on_start")
        if self._team.driver.arriving:
            self._team.driver.leave("it evaluates before its first step")
        evaluation = Evaluation(self, self._team, self._rounds_of(dataloader))
        with evaluation.installed():
            return super().evaluation_loop(evaluation, *args, **kwargs)

    # Saving.

    def is_world_process_zero(self) -> bool:
        return Leader.of_job(super().is_world_process_zero())

    def is_local_process_zero(self) -> bool:
        return Leader.of_host(super().is_local_process_zero())

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(super()._save_checkpoint, *args, **kwargs)

        def save_current() -> None:
            self._whole.spread_dense()
            save()

        self._writes.now("saving a checkpoint", save_current)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self._team.check_step()

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._team.accept_step()
        self._whole.spread_dense()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._whole.spread_dense()
        self._steps.place = None  # There is no way back into the loop.
        self._tr_loss.fill_(self._first_loss)  # For `train_loss`, stock does not gather what it has not logged.
        return super()._finalize_training(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = functools.partial(super().save_model, output_dir, _internal_call)

        def save_whole() -> None:
            weights = self._whole.state_dict()
            with mock.patch.object(self.accelerator, "get_state_dict", lambda _: weights):
                save()

        # Without the key that gathers ZeRO-3's weights, stock saves a checkpoint in place of the model.
        engine = self.deepspeed
        as_stock = engine is None or (
            engine.zero_optimization_partition_weights() and not engine.zero_gather_16bit_weights_on_model_save()
        )
        self._write(f"save_model({output_dir or self.args.output_dir})", save if as_stock else save_whole)

    def save_state(self) -> None:
        self._write("save_state", super().save_state)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        self._write(f"save_metrics({split})", functools.partial(super().save_metrics, split, dict(metrics), combined))

    def _write(self, what: str, write: Callable[[], object]) -> None:
        if self.deepspeed is None:
            write()
        elif not self._team.driver.arriving:
            self._writes.by_the_end(what, write)


def _initialize(config_params: dict[str, Any], **arguments: Any) -> Any:
    """A whole micro-batch is one sample to the engine."""
    samples = config_params["train_batch_size"] // config_params["train_micro_batch_size_per_gpu"]
    sizes = {"train_batch_size": samples, "train_micro_batch_size_per_gpu": 1}
    made = initialize(config=config_params | sizes, **arguments)
    made[0].optimizer.overflow = False  # accelerate looks for it only now, and else never skips the schedule.
    return made
