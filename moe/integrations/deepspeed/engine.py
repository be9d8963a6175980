"""`initialize`, and the engine that it returns."""

import atexit
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import PipelineModule
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from moe.integrations.deepspeed import checkpoints, whole_weights
from moe.integrations.deepspeed.autoep import adopt_blocks
from moe.integrations.deepspeed.base import LocalEngine
from moe.integrations.deepspeed.batches import GlobalBatch
from moe.integrations.deepspeed.config import SECTION, read_config, read_settings, replaced_keys, zero_stage
from moe.integrations.deepspeed.experts import AdoptedExperts, prepare_for_sharding
from moe.integrations.deepspeed.gathering import Gathering
from moe.integrations.deepspeed.initial import BuiltWeights
from moe.integrations.deepspeed.layers import adopt_layers
from moe.integrations.deepspeed.leader import LeaderMonitor, as_rank_0, let_save_pretrained
from moe.integrations.deepspeed.loader import Loader
from moe.integrations.deepspeed.notices import (
    EXPERTS_MOVED,
    KEPT_GRADIENTS,
    LOADED_IN_PLACE,
    NO_OPTIMIZER_STATE,
    NOT_GATHERED,
    NOT_TRAINED,
    UNSAVED_VALUES,
    precision_notice,
    redundancy_notice,
    resume_notice,
)
from moe.integrations.deepspeed.optimizer import ClientOptimizer
from moe.integrations.deepspeed.own_names import export_metadata
from moe.integrations.deepspeed.partitioned import mark_as_partitioned
from moe.integrations.deepspeed.position import capture, settings_of
from moe.integrations.deepspeed.relaunch import relaunch_if_unsupervised
from moe.integrations.deepspeed.samplers import watch_samplers
from moe.integrations.deepspeed.stepper import LossFunction, Stepper
from moe.integrations.deepspeed.stock_layout import StockLayout
from moe.integrations.deepspeed.surface import with_refusals
from moe.integrations.deepspeed.trainable import as_trained
from moe.integrations.deepspeed.usual_loop import UsualLoop
from moe.integrations.deepspeed.wrapper import is_wrapped, loss_scale, skips_overflow, wrap
from moe.integrations.deepspeed.zero3 import Forwards
from moe.integrations.deepspeed.zero_init import check_zero_init, end_zero_init
from moe.placement import ExpertPolicy
from moe.placement.describe import describe_experts
from nonuniform.coordinator.client import Client
from nonuniform.errors import InputError
from nonuniform.launcher import script_group
from nonuniform.runtime.device import claim_device
from nonuniform.runtime.job import Job
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.runtime.step import Step
from nonuniform.runtime.step_planner import Batching
from nonuniform.state.sharded import ReplicatedTensor


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple["Engine", torch.optim.Optimizer, Loader | None, Any]:
    """Returns the engine, optimizer, loader and scheduler, once this rank has joined the job.

    The arguments are those of `deepspeed.initialize`. See docs/deepspeed.md for the ones that are refused.
    """
    values = read_config(args, config_params if config is None else config)
    if not isinstance(model, nn.Module):
        raise InputError("initialize needs a model")
    if isinstance(model, PipelineModule):
        raise InputError("the pipeline engine (PipelineModule) is not supported; pass an ordinary module")
    if mpu is not None or mesh_param:
        raise InputError("model and sequence parallelism (mpu, mesh_param) are not supported; leave them out")
    if optimizer is None and "optimizer" not in values:
        raise InputError('initialize needs an optimizer: pass one, or give the config an "optimizer" section')
    if script_group.ScriptGroup.driver is not None:
        raise InputError("a script can call initialize only once; put all that it trains in one module")
    relaunch_if_unsupervised()
    if not torch.distributed.is_initialized():
        script_group.install()
    deepspeed.init_distributed()
    client = Client.current()
    check_zero_init(model, zero_stage(values), client.world)
    end_zero_init()
    settings = read_settings(values.get(SECTION), client.world, ep_size=1, zero_stage=zero_stage(values))
    device = claim_device(client, settings.parallel)
    engine = Engine(args, model, optimizer, model_parameters, lr_scheduler, collate_fn, values, device)
    engine.join(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


@with_refusals
class Engine(LocalEngine):
    """A `DeepSpeedEngine` whose state belongs to a job. It, its optimizer and its scheduler outlive every failure."""

    monitor: Any
    losses: Tensor | None
    _lr_kwargs: Mapping[str, Any] | None = None
    _coming = (0, 0)
    """The samples and micro-steps that the open step adds to the counters."""

    def join(self, training_data: Any) -> None:
        """Hand the experts and the optimizer's state to the job, and take this rank's place in it."""
        client, model, config = Client.current(), self.module, self._config
        sizes = [module.ep_size for module in model.modules() if isinstance(module, MoE)]
        sizes += [config.expert_parallel_config.autoep_size] if config.expert_parallel_config.enabled else []
        settings = read_settings(
            self.config.get(SECTION), client.world, max(sizes, default=1), config.zero_config.stage
        )
        if training_data is not None:
            self.training_data, samples = training_data, self.train_batch_size() // self.gradient_accumulation_steps()
            self.training_dataloader = Loader(
                training_data,
                samples,
                self.dataloader_drop_last(),
                self.collate_fn,
                client.rank,
                client.world,
                self._speeds,
            )
        policy = ExpertPolicy(settings.parallel.copies(client.hosts), settings.parallel.spare_experts)
        adopt_layers(model, policy, self._round_trip)
        adopt_blocks(model, policy, self._round_trip)
        layers = [module for module in model.modules() if isinstance(module, AdoptedExperts)]
        prepare_for_sharding(model, settings.parallel)
        self.stock_layout = StockLayout(model, self.optimizer)
        rule = self._take_optimizer()
        built = BuiltWeights(layers, self.zero_init_parts, client.world)
        skips = skips_overflow(self, config.bfloat16_config.check_grad_overflow)
        total, micro = self.train_batch_size(), self.train_micro_batch_size_per_gpu()
        batching = Batching(total, micro, nonfinite="skip" if skips else "stop")
        with as_trained(model, self.optimizer, is_wrapped(self)) as self._left_out:
            self.job = job = Job(
                model,
                rule,
                batching,
                settings,
                initial=built,
                metadata=export_metadata(model),
                annotate=describe_experts,
                by_invitation=True,
            )
        rule.follows_model = job.state.fetcher.goes_stale
        driver = LoopDriver(job)
        if not job.extra:  # Neither resumed nor joined late.
            driver.interlude("initialize", partial(built.deal, job.state))
        built.release()
        asked = settings_of(capture(self, rule))
        self._stepper = Stepper(self, driver, rule, settings.parallel.shard_optimizer or job.state.fetcher.goes_stale)
        if driver.arriving:
            _show_built_weights(job)
        else:
            self._stepper.refresh()
        self._stepper.record()
        self._connect_script(driver)
        notices = [
            redundancy_notice(settings, client.hosts) if layers else None,
            resume_notice(job.extra.setdefault("settings", asked), asked, self.global_steps),
            precision_notice(self),
            *replaced_keys(self.config),
        ]
        for notice in filter(None, notices) if job.is_leader and not driver.arriving else ():
            driver.warn(notice)

    def _take_optimizer(self) -> ClientOptimizer:
        rule = ClientOptimizer(self.optimizer, self.module, self.gradient_clipping(), self._applied)
        rule.guard()
        rule.skips_absent = not is_wrapped(self)
        if is_wrapped(self):
            wrap(self)
        if self.bfloat16_enabled() and not self.zero_optimization():
            rule.updates = 1  # Stock's wrapper makes its state by a step on zero gradients, which Adam counts.
        return rule

    def _connect_script(self, driver: LoopDriver) -> None:
        """Have the script's forwards, collectives, monitors and end follow the job."""
        model, self._loop = self.module, UsualLoop(self, self._stepper)
        self.param_names = {parameter: name for name, parameter in model.named_parameters()}
        self.monitor = LeaderMonitor(self.monitor, self.global_rank, lambda: self.is_leader)
        let_save_pretrained(lambda: self.is_leader or self.global_rank == 0)
        model.register_forward_pre_hook(torch.compiler.disable(self._loop.before_forward))
        model.register_forward_hook(torch.compiler.disable(self._loop.after_forward), prepend=True, with_kwargs=True)
        self.optimizer.register_state_dict_pre_hook(lambda _: driver.warn_once(NO_OPTIMIZER_STATE))
        if self.zero_optimization():
            self._loop.access.attach()
        if is_wrapped(self):
            model.register_load_state_dict_pre_hook(lambda *_: driver.warn_once(LOADED_IN_PLACE, leader_only=True))
        for experts in (module for module in model.modules() if isinstance(module, AdoptedExperts)):
            experts.on_new_parameters.append(lambda: setattr(Client.current(), "hint", EXPERTS_MOVED))
        watch_samplers()
        script_group.follow(driver)
        if self.zero_optimization_partition_weights():
            mark_as_partitioned(model, self.job.state)
            Gathering(driver, self._loop, Forwards(model, driver, self._loop)).install()
        atexit.register(driver.end)

    @property
    def live_ranks(self) -> list[int]:
        """As of the last step or collective."""
        return self.job.mesh.world.ranks.tolist()

    @property
    def is_leader(self) -> bool:
        """True on exactly one live rank: the one that should log and save."""
        return self.job.is_leader

    def train_batch(self, batch: Any, loss_fn: LossFunction) -> Tensor:
        """Take one exact step, again if a rank is lost, and return its mean loss.

        If the job had to go back to a checkpoint, no step is taken, the result is NaN, and `global_steps` says where
        to go on.

        Args:
            batch: The global batch, the same on every rank.
            loss_fn: Gets the module and a slice of the batch, and returns its mean loss or `(sum, count)`.
        """
        if self._loop.weights:
            raise InputError("train_batch was called between engine.backward and the engine.step that applies it")
        if self._loop.access.pending:
            raise InputError("safe_set_* takes effect in engine.step(), and is not supported with train_batch")
        whole = GlobalBatch(batch)
        self._coming = (whole.size, self.gradient_accumulation_steps())
        with torch.enable_grad():
            step = self._stepper.train_batch(whole, loss_fn)
        if step is not None:
            self._monitor_loss(step.loss, self.global_samples - whole.size * step.committed)
        self._note(step)
        return torch.tensor(float("nan") if step is None else step.loss, device=self.device)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._loop.forward(inputs, kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        passes = self.gradient_accumulation_steps()
        boundary = self.is_gradient_accumulation_boundary() and not self.inside_no_sync_ctxt
        self._loop.backward(loss if scale_wrt_gas else loss * passes, retain_graph, boundary)
        share = loss / passes if scale_wrt_gas else loss
        if self.monitor.enabled:
            self.losses = share.detach().float() + (0 if self.losses is None else self.losses)
        return share

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """An interrupted step is skipped as an overflow is: it counts, but weights and scheduler stay."""
        self._step_applied = False
        if self.managed_gradient_accumulation() and not self.is_gradient_accumulation_boundary():
            self.micro_steps += 1
            return
        samples, managed = self.train_batch_size(), self.managed_gradient_accumulation()
        samples = samples if managed else samples // self.gradient_accumulation_steps() * len(self._loop.weights)
        self._coming, self._lr_kwargs, before = (samples, 1), lr_kwargs, self.global_samples
        if (step := self._loop.step()) is None and not self._stepper.follow_job():
            self.skipped_steps += 1
            self._count_step()
        if step is not None and self.losses is not None:
            self._monitor_loss(self.losses.item(), before)
        self._note(step)

    def zero_grad(self) -> None:
        if self.zero_optimization() and self._loop.gradients.to_mean is not None:
            self._stepper.driver.warn_once(KEPT_GRADIENTS, leader_only=True)
        super().zero_grad()

    def get_data_parallel_rank(self) -> int:
        return self.global_rank

    def get_model_parallel_rank(self) -> int:
        return 0

    get_tensor_parallel_rank = get_model_parallel_rank

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write a checkpoint that any number of ranks can load, and stock DeepSpeed's files beside it.

        The arguments are those of the stock method.
        """
        if self._loop.access.pending:
            self._stepper.driver.warn_once(UNSAVED_VALUES, leader_only=True)
        folder = Path(save_dir) / str(f"global_step{self.global_steps}" if tag is None else tag)
        return checkpoints.save(self, self._stepper, folder, client_state or {}, save_latest, exclude_frozen_parameters)

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the whole model's state dict, with every expert. The arguments are those of the stock method."""
        if self.zero_optimization_partition_weights() and not self.zero_gather_16bit_weights_on_model_save():
            self._stepper.driver.warn_once(NOT_GATHERED, leader_only=True)
            return False
        return whole_weights.save_model(self, self._stepper, save_dir, save_filename, exclude_frozen_parameters)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """accelerate and transformers call it."""
        return whole_weights.consolidated(self, self._stepper, exclude_frozen_parameters)

    def module_state_dict(
        self,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """Refused if other ranks have experts that this one lacks. The arguments are those of the stock method."""
        return whole_weights.state_dict(self, destination, prefix, keep_vars, exclude_frozen_parameters)

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Load one of our checkpoints, or a stock one. The arguments are those of the stock method."""
        if custom_load_fn is not None:
            raise InputError("load_checkpoint does not support custom_load_fn; load such weights before initialize")
        if (folder := checkpoints.find(Path(load_dir), tag)) is None:
            return None, None
        self._loop.forget()
        self._loop.access.pending.clear()
        wanted = {"counters": True, "optimizer": load_optimizer_states, "scheduler": load_lr_scheduler_states}
        parts = {part for part, asked in wanted.items() if asked and not load_module_only}
        return str(folder), checkpoints.load(self, self._stepper, folder, load_module_strict, parts)

    def _speeds(self) -> Any:
        return self._loop.speeds()

    @torch.compiler.disable
    def _round_trip(self, *arguments: Any) -> Tensor:
        return self._loop.round_trip(*arguments)

    def _applied(self, step: int) -> None:
        """Inside the commit, so that a checkpoint of this step has the scheduler's next state."""
        if self.lr_scheduler is not None:
            try:
                self.lr_scheduler.step(**(self._lr_kwargs or {}))
            except TypeError:
                self.lr_scheduler.step(self.train_batch_size())  # Megatron's takes the samples, as stock allows.
        self._update_scale(overflow=False)
        self._count_step()
        self._stepper.applied(step)

    def _count_step(self) -> None:
        samples, micro_steps = self._coming
        self.global_steps += 1
        self.global_samples += samples
        self.micro_steps += micro_steps

    def _update_scale(self, overflow: bool) -> None:
        if is_wrapped(self):
            with as_rank_0(self.is_leader):
                self.optimizer.loss_scaler.update_scale(overflow)

    def _note(self, step: Step | None) -> None:
        """The end of a step that was applied, was skipped as not finite, or was interrupted."""
        applied = step is not None and step.committed
        self._step_applied, self.optimizer.overflow = applied, not applied
        self._lr_kwargs = self.losses = None
        if step is None:
            return
        if step.skipped:
            self._update_scale(overflow=True)
            self.skipped_steps += 1
            self._count_step()
        self._global_grad_norm = step.grad_norm if applied else math.inf
        if name := next((name for name, unfrozen in self._left_out.items() if unfrozen()), None):
            self._stepper.driver.warn_once(NOT_TRAINED.format(name), leader_only=True)
        if self.steps_per_print() and self.global_steps % self.steps_per_print() == 0:
            with as_rank_0(self.is_leader):
                self._report_progress(self.global_steps)
        if self.monitor.enabled:
            figures = {"lr": self.get_lr()[0]} | ({"loss_scale": loss_scale(self)} if self.fp16_enabled() else {})
            self.monitor.write_events([(f"Train/Samples/{k}", v, self.global_samples) for k, v in figures.items()])

    def _monitor_loss(self, loss: float, samples_before: int) -> None:
        if self.monitor.enabled:
            self.monitor.write_events([("Train/Samples/train_loss", loss, samples_before)])


def _show_built_weights(job: Job) -> None:
    """Under ZeRO-2, a newcomer's script may read its model before the first step brings it the job's weights."""
    fetcher = job.state.fetcher
    for tensor, weight in fetcher.weights.items() if fetcher.goes_stale else ():
        if isinstance(tensor, ReplicatedTensor) and tensor.as_built is not None and not weight.is_shown:
            weight.show(tensor.as_built.to(job.device).reshape(tensor.count, -1))
