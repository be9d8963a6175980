"""`initialize`, and the engine that it returns."""

import atexit
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import deepspeed
import torch
from deepspeed import PipelineModule
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from moe.integrations.deepspeed import checkpoints
from moe.integrations.deepspeed.autoep import adopt_blocks
from moe.integrations.deepspeed.base import LocalEngine
from moe.integrations.deepspeed.batches import GlobalBatch
from moe.integrations.deepspeed.config import SECTION, read_config, read_settings
from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.initial import BuiltWeights
from moe.integrations.deepspeed.layers import adopt_layers
from moe.integrations.deepspeed.loader import Loader
from moe.integrations.deepspeed.notices import NO_OPTIMIZER_STATE, redundancy_notice
from moe.integrations.deepspeed.optimizer import ClientOptimizer
from moe.integrations.deepspeed.relaunch import relaunch_if_unsupervised
from moe.integrations.deepspeed.stepper import LossFunction, Stepper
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
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise InputError("the model was built under zero.Init, but ZeRO-3 is not supported; build it as usual")
    if optimizer is None and "optimizer" not in values:
        raise InputError('initialize needs an optimizer: pass one, or give the config an "optimizer" section')
    if script_group.ScriptGroup.driver is not None:
        raise InputError("a script can call initialize only once; put all that it trains in one module")
    relaunch_if_unsupervised()
    if not torch.distributed.is_initialized():
        script_group.install()
    deepspeed.init_distributed()
    client = Client.current()
    device = claim_device(client, read_settings(values.get(SECTION), client.world, ep_size=1, zero_stage=0).parallel)
    engine = Engine(args, model, optimizer, model_parameters, lr_scheduler, collate_fn, values, device)
    engine.join(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


class Engine(LocalEngine):
    """A `DeepSpeedEngine` whose state belongs to a job. It, its optimizer and its scheduler outlive every failure."""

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
        rule = ClientOptimizer(self.optimizer, model, self.gradient_clipping(), self._applied)
        built, batching = BuiltWeights(layers), Batching(self.train_batch_size(), self.train_micro_batch_size_per_gpu())

        job = Job(model, rule, batching, settings, initial=built, annotate=describe_experts, by_invitation=True)
        driver = LoopDriver(job)
        if not job.extra:  # Neither resumed nor joined late.
            driver.interlude("initialize", built.deal)
        built.release()
        self.job = job
        self.param_names = {parameter: name for name, parameter in model.named_parameters()}
        self._stepper = Stepper(self, driver, rule, settings.parallel.shard_optimizer)
        self._stepper.record()
        model.register_forward_pre_hook(torch.compiler.disable(self._stepper.before_forward))
        model.register_forward_hook(torch.compiler.disable(self._stepper.after_forward))
        self.optimizer.register_state_dict_pre_hook(functools.cache(lambda _: driver.warn(NO_OPTIMIZER_STATE)))
        script_group.follow(driver)
        atexit.register(driver.end)
        notice = redundancy_notice(settings, client.hosts) if layers else None
        if notice and driver.job.is_leader and not driver.arriving:
            driver.warn(notice)

    @property
    def live_ranks(self) -> list[int]:
        """As of the last step or collective."""
        return self.job.mesh.world.ranks.tolist()

    def train_batch(self, batch: Any, loss_fn: LossFunction) -> Tensor:
        """Take one exact step, again if a rank is lost, and return its mean loss.

        If the job had to go back to a checkpoint, no step is taken, the result is NaN, and `global_steps` says where
        to go on.

        Args:
            batch: The global batch, the same on every rank.
            loss_fn: Gets the module and a slice of the batch, and returns its mean loss or `(sum, count)`.
        """
        whole = GlobalBatch(batch)
        self._coming = (whole.size, self.gradient_accumulation_steps())
        with torch.enable_grad():
            step = self._stepper.train_batch(whole, loss_fn)
        self._note(step)
        return torch.tensor(float("nan") if step is None else step.loss, device=self.device)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        passes = self.gradient_accumulation_steps()
        self._stepper.backward(loss if scale_wrt_gas else loss * passes, retain_graph)
        return loss / passes if scale_wrt_gas else loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """An interrupted step is skipped as an overflow is: it counts, but weights and scheduler stay."""
        self._step_applied = False
        if self.managed_gradient_accumulation() and not self.is_gradient_accumulation_boundary():
            self.micro_steps += 1
            return
        self._coming, self._lr_kwargs = (self.train_batch_size(), 1), lr_kwargs
        if (step := self._stepper.step()) is None and not self._stepper.follow_job():
            self.skipped_steps += 1
            self._count_step()
        self._note(step)

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write a checkpoint that any number of ranks can load, with the weights in stock DeepSpeed's format too.

        The arguments are those of the stock method.
        """
        folder = Path(save_dir) / str(f"global_step{self.global_steps}" if tag is None else tag)
        return checkpoints.save(self, self._stepper, folder, client_state or {}, save_latest)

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
        """Load one of our checkpoints, or the weights of a stock one. The arguments are those of the stock method."""
        if custom_load_fn is not None:
            raise InputError("load_checkpoint does not support custom_load_fn; load such weights before initialize")
        if (folder := checkpoints.find(Path(load_dir), tag)) is None:
            return None, None
        wanted = {"counters": True, "optimizer": load_optimizer_states, "scheduler": load_lr_scheduler_states}
        parts = {part for part, asked in wanted.items() if asked and not load_module_only}
        return str(folder), checkpoints.load(self, self._stepper, folder, load_module_strict, parts)

    def set_train_batch_size(self, *_: Any) -> NoReturn:
        raise InputError("the batch size cannot be set after initialize; train_batch takes a batch of any size")

    set_train_micro_batch_size = set_train_batch_size

    def _speeds(self) -> Any:
        return self._stepper.speeds()

    @torch.compiler.disable
    def _round_trip(self, *arguments: Any) -> Tensor:
        return self._stepper.round_trip(*arguments)

    def _applied(self, step: int) -> None:
        """Inside the commit, so that a checkpoint of this step has the scheduler's next state."""
        if self.lr_scheduler is not None:
            try:
                self.lr_scheduler.step(**(self._lr_kwargs or {}))
            except TypeError:
                self.lr_scheduler.step(self.train_batch_size())  # Megatron's takes the samples, as stock allows.
        self._count_step()
        self._stepper.applied(step)

    def _count_step(self) -> None:
        samples, micro_steps = self._coming
        self.global_steps += 1
        self.global_samples += samples
        self.micro_steps += micro_steps

    def _note(self, step: Step | None) -> None:
        self._step_applied, self._lr_kwargs = step is not None, None
        self.optimizer.overflow = step is None
        if step is None:
            return
        self._global_grad_norm = step.grad_norm
        if self.steps_per_print() and self.global_steps % self.steps_per_print() == 0:
            self._report_progress(self.global_steps)
        if self.monitor.enabled and self.global_rank == 0:
            figures = {"train_loss": step.loss, "lr": self.get_lr()[0]}
            self.monitor.write_events([(f"Train/Samples/{k}", v, self.global_samples) for k, v in figures.items()])
