"""`save_checkpoint` and `load_checkpoint`. A tag's folder has our checkpoint and, beside it, stock's files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor

from moe.integrations.deepspeed.stepper import Stepper
from moe.integrations.deepspeed.stock_files import (
    StockWeights,
    dense_entries,
    frozen_keys,
    remove_files,
    remove_partial_files,
    some,
    weight_files,
    write_file,
)
from moe.integrations.deepspeed.stock_position import StockCheckpoint
from moe.integrations.deepspeed.stock_zero3 import Zero3Weights
from moe.integrations.deepspeed.to_stock import OptimizerFiles
from moe.integrations.saved import DENSE_FILE, LATEST, OURS, STOCK_ONLY, has_stock_files, is_outdated, zero3_model_file
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import MANIFEST, DamagedCheckpointError, Manifest, read_manifest, verify
from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError, JobError
from nonuniform.partition.layout import Ints
from nonuniform.runtime.step import Step
from nonuniform.state.model import ModelState, Source
from nonuniform.state.plain import from_plain, to_plain
from nonuniform.state.sharded import MASTER, WEIGHT, ShardedTensor

# A script may pass on the client state of an earlier checkpoint, in which stock has described that one with these.
_DESCRIPTIVE = (
    STOCK_ONLY,
    "param_shapes",
    "shared_params",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "optimizer",
    "lr_scheduler",
)
_KEEPS_FROZEN = (
    f"exclude_frozen_parameters applies only to stock's files: {OURS}/ keeps the frozen weights, which a rollback "
    "needs, and load_checkpoint restores them"
)


def save(
    engine: DeepSpeedEngine,
    stepper: Stepper,
    folder: Path,
    client_state: Mapping[str, Any],
    latest: bool,
    exclude_frozen: bool,
) -> bool:
    """False if a failure rolled the job back meanwhile."""
    driver, job = stepper.driver, stepper.driver.job
    client = {}
    for key, value in client_state.items():
        try:
            client[key] = to_plain(value)
        except TypeError as error:
            raise InputError(f"client_state[{key!r}]: {error}; use numbers, text, tensors and containers") from None
    if driver.arriving:
        return False

    def clear(mesh: Mesh) -> None:
        if mesh.world.index == 0:
            with mesh.meter.doing("storage"):
                remove_files(folder)

    def convert(mesh: Mesh) -> list[str]:
        saved = CheckpointReader(folder / OURS, manifest := read_manifest(folder / OURS))
        position = manifest.progress.extra
        optimizer = OptimizerFiles(engine, engine.stock_layout, job.state, saved, position, folder)

        def fields() -> dict[str, Any]:
            kept = {key: value for key, value in client_state.items() if key not in _DESCRIPTIVE}
            found = {"optimizer": None, "lr_scheduler": None} | kept | position["counters"] | optimizer.dense_fields()
            if position["scheduler"] is not None:
                found["lr_scheduler"] = {key: from_plain(value) for key, value in position["scheduler"].items()}
            return found

        if optimizer.has_weights:
            weights = optimizer.zero3_model_files(exclude_frozen, fields)
        else:
            weights = weight_files(saved, engine.module, job.state, exclude_frozen, fields)
        files = {**weights, **optimizer.others()}
        with mesh.meter.doing("storage"):
            for name in list(files)[mesh.world.index :: mesh.world.size]:
                write_file(files[name](), folder / name, job.rank)
        return optimizer.warnings()

    def finish(mesh: Mesh) -> None:
        if mesh.world.index == 0:
            remove_partial_files(folder)
        if mesh.world.index == 0 and latest:
            (partial := folder.with_name(f".{LATEST}.partial")).write_text(folder.name)
            os.replace(partial, folder.with_name(LATEST))

    driver.together(f"save_checkpoint of {folder.name[-40:]}", lambda _: None)
    if stepper.follow_job():
        return False
    stepper.record()
    job.extra["client"] = client
    job.save(folder / OURS)
    job.extra.pop("client", None)
    if stepper.follow_job():
        return False
    try:
        driver.together("save_checkpoint", clear)
        warnings = driver.together("save_checkpoint", convert)
        driver.together("save_checkpoint", finish)
    except (OSError, RuntimeError) as error:
        raise JobError(f"the checkpoint in {folder} could not be finished: {error}") from None
    if exclude_frozen and frozen_keys(engine.module):
        warnings.append(_KEEPS_FROZEN)
    for warning in warnings:
        driver.warn_once(warning, leader_only=True)
    stepper.follow_job()
    return True


def find(load_dir: Path, tag: Any) -> Path | None:
    """The tag's folder. None if no tag is given and there is no checkpoint yet, as in a run's first launch."""
    if tag is None:
        if not (load_dir / LATEST).is_file():
            return None
        tag = (load_dir / LATEST).read_text().strip()
    folder = load_dir / str(tag)
    if has_stock_files(folder) or any(path.is_file() for path in (folder / OURS / MANIFEST, folder / MANIFEST)):
        return folder
    raise InputError(f"there is no checkpoint in {folder}; check the folder and the tag")


def load(engine: DeepSpeedEngine, stepper: Stepper, folder: Path, strict: bool, parts: set[str]) -> dict[str, Any]:
    """Load the weights and, as far as the checkpoint has them, the `parts`: counters, optimizer, scheduler.

    Returns the client's state. A newcomer gets only that, since the job that it has joined is further on.
    """
    driver, job = stepper.driver, stepper.driver.job
    own = _open_own(folder, job.state, strict, checksums="optimizer" not in parts)
    source: Source
    lacking: list[ShardedTensor] = []
    if own is None:
        weights = _open_stock(folder, engine, job.state, strict)
        client = {key: value for key, value in weights.fields.items() if key != "optimizer"}
        if driver.arriving:
            return client
        lacking = [tensor for _, tensor in job.state.model_tensors() if not weights.has(tensor)]
        stock = StockCheckpoint(folder, weights, engine, stepper, parts)
        source, position, warnings = stock.source, stock.position, stock.warnings
    else:
        source, position = own, own.position
        client = position["counters"] | {key: from_plain(value) for key, value in position.get("client", {}).items()}
        if driver.arriving:
            return client
        warnings = own.optimizer_differences(engine, job.state) if "optimizer" in parts else []
    if "scheduler" in parts and engine.lr_scheduler is not None and position.get("scheduler") is None:
        warnings.append("it has no scheduler state, so the schedule starts afresh")
    entries = dense_entries(engine.module, job.state)
    if extra := [key for key in entries if key.endswith("_extra_state")]:
        warnings.append(f"a module's extra state is not loaded: {some(extra)}")

    def fill(step: Step) -> None:
        step.transfer.finish()
        # A source gives the model's own values for a weight that it lacks, but those are not in the model.
        kept = {t.pieces: t.pieces.fields[WEIGHT].values.clone() for t in lacking if t.pieces is not None}
        with step.mesh.meter.doing("storage"):
            job.state.load(source)
        for pieces, values in kept.items():
            for field in {WEIGHT, MASTER} & pieces.fields.keys():
                pieces.fields[field].values.copy_(values)

    if 0 < stepper.first_step == job.completed and driver.job.is_leader:
        driver.warn(f"the job had resumed at step {engine.global_steps}, and now loads {folder} in place of that")
    stepper.discard()
    if own is not None and "optimizer" in parts:
        driver.together("load_checkpoint", lambda _: None)
        job.load(own.folder)
        job.extra.pop("client", None)
    else:
        driver.interlude("load_checkpoint", fill)
    stepper.refresh()
    # As in stock, the loader stays where it is: the script may have its own way to skip ahead.
    wanted = parts | ({"updates", "missed", "groups", "scaler"} if "optimizer" in parts else set())
    taken = {part: value for part, value in position.items() if part in wanted}
    stepper.go_to({"updates": 0} | taken)
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    has_rates = len(taken.get("groups", ())) == len(engine.optimizer.param_groups)
    if "optimizer" in parts and not has_rates and taken.get("scheduler") and engine.lr_scheduler is not None:
        _take_rates_from_scheduler(engine)
    for warning in warnings if job.is_leader else ():
        driver.warn(f"loading {folder}: {warning}")
    stepper.record()
    return client


def _take_rates_from_scheduler(engine: DeepSpeedEngine) -> None:
    """For a checkpoint without the optimizer's settings, among which the present rates are."""
    scheduler = engine.lr_scheduler
    rates = scheduler.state_dict().get("_last_lr") or getattr(scheduler, "get_lr", list)()
    for group, rate in zip(engine.optimizer.param_groups, rates, strict=False):
        group["lr"] = rate


class _OwnCheckpoint(CheckpointReader):
    """As a `Source` it gives only the weights."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.folder, self.position = folder, manifest.progress.extra

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        return super().read(tensor, field, units) if field == WEIGHT else None

    def optimizer_differences(self, engine: DeepSpeedEngine, state: ModelState) -> list[str]:
        """Warnings of what the script's optimizer will not get."""
        found = []
        trained = sorted(engine.stock_layout.trained)
        if lacking := [name for name in trained if any(f"{name}:{m}" not in self._keys for m in state.moments)]:
            found.append(f"it lacks moments of {some(lacking)}, which start at zero")
        if len(self.position["groups"]) != len(engine.optimizer.param_groups):
            found.append("its optimizer has another number of parameter groups, so they keep the script's settings")
        return found


def _open_stock(folder: Path, engine: DeepSpeedEngine, state: ModelState, strict: bool) -> StockWeights | Zero3Weights:
    if not (folder / zero3_model_file(0)).is_file():
        return StockWeights(folder, engine.module, state, strict)
    if (folder / DENSE_FILE).is_file():
        raise InputError(f"{folder} has files of ZeRO-3 and of a lower stage, of two saves; remove the older")
    return Zero3Weights(folder, engine.module, state, engine.stock_layout, strict)


def _open_own(folder: Path, state: ModelState, strict: bool, checksums: bool) -> _OwnCheckpoint | None:
    """None if stock's files are to be read: they are alone, or newer, or only a part of them fits the model."""
    ours = next((path for path in (folder / OURS, folder) if (path / MANIFEST).is_file()), None)
    if ours is None or is_outdated(ours):
        return None
    try:
        manifest = read_manifest(ours)
        if checksums:
            verify(ours, manifest)
        own = _OwnCheckpoint(ours, manifest)
    except DamagedCheckpointError as error:
        raise InputError(f"cannot load {ours}: {error}") from None
    if "counters" not in own.position:
        raise InputError(f"{ours} was not written by a DeepSpeed script")
    try:
        own.check_fits(state)
    except InputError:
        if strict or not has_stock_files(folder):
            raise
        return None
    return own
