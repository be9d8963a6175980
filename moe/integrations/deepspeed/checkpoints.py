"""`save_checkpoint` and `load_checkpoint`. A tag's folder has our checkpoint and, beside it, stock's weight files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor

from moe.integrations.deepspeed.plain import from_plain, to_plain
from moe.integrations.deepspeed.position import COUNTERS
from moe.integrations.deepspeed.stepper import Stepper
from moe.integrations.deepspeed.stock_files import DENSE_FILE, StockWeights, write_stock
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import MANIFEST, DamagedCheckpointError, Manifest, read_manifest, verify
from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError, JobError
from nonuniform.partition.layout import Ints
from nonuniform.runtime.step import Step
from nonuniform.state.model import Source
from nonuniform.state.sharded import WEIGHT, ShardedTensor

OURS, LATEST = "nonuniform", "latest"


def save(
    engine: DeepSpeedEngine, stepper: Stepper, folder: Path, client_state: Mapping[str, Any], latest: bool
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

    def convert(mesh: Mesh) -> None:
        saved = CheckpointReader(folder / OURS, manifest := read_manifest(folder / OURS))
        fields = manifest.progress.extra["counters"] | {"dp_world_size": engine.world_size, "optimizer": None}
        scheduler = manifest.progress.extra["scheduler"]
        fields["lr_scheduler"] = scheduler and {key: from_plain(value) for key, value in scheduler.items()}
        with mesh.meter.doing("storage"):
            turn = slice(mesh.world.index, None, mesh.world.size)
            write_stock(folder, saved, engine.module, job.state, {**fields, **client_state}, turn)

    def name_latest(mesh: Mesh) -> None:
        if mesh.world.index == 0:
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
        driver.together("save_checkpoint", convert)
        if latest:
            driver.together("save_checkpoint", name_latest)
    except (OSError, RuntimeError) as error:
        raise JobError(f"the checkpoint in {folder} could not be finished: {error}") from None
    stepper.follow_job()
    return True


def find(load_dir: Path, tag: Any) -> Path | None:
    """The tag's folder. None if no tag is given and there is no checkpoint yet, as in a run's first launch."""
    if tag is None:
        if not (load_dir / LATEST).is_file():
            return None
        tag = (load_dir / LATEST).read_text().strip()
    folder = load_dir / str(tag)
    if not any(path.is_file() for path in (folder / OURS / MANIFEST, folder / MANIFEST, folder / DENSE_FILE)):
        raise InputError(f"there is no checkpoint in {folder}; check the folder and the tag")
    return folder


def load(engine: DeepSpeedEngine, stepper: Stepper, folder: Path, strict: bool, parts: set[str]) -> dict[str, Any]:
    """Load the weights and, as far as the checkpoint has them, the `parts`: counters, optimizer, scheduler.

    Returns the client's state. A newcomer gets only that, since the job that it has joined is further on.
    """
    driver, job = stepper.driver, stepper.driver.job
    ours = next((path for path in (folder / OURS, folder) if (path / MANIFEST).is_file()), None)
    source: Source
    if ours is None:
        source = stock = StockWeights(folder, engine.module, job.state, strict)
        client, counters = stock.fields, {name: stock.fields[name] for name in COUNTERS if name in stock.fields}
        scheduler = stock.fields.get("lr_scheduler")
        position = {"counters": counters, "scheduler": scheduler and {k: to_plain(v) for k, v in scheduler.items()}}
    else:
        position = (manifest := _manifest(ours, checksums="optimizer" not in parts)).progress.extra
        client = position.get("counters", {}) | {k: from_plain(v) for k, v in position.get("client", {}).items()}
        source = _WeightsOnly(ours, manifest)
        source.check_fits(job.state)
    if driver.arriving:
        return client

    def fill(step: Step) -> None:
        step.transfer.finish()
        with step.mesh.meter.doing("storage"):
            job.state.load(source)

    if 0 < stepper.first_step == job.completed and driver.job.is_leader:
        driver.warn(f"the job had resumed at step {engine.global_steps}, and now loads {folder} in place of that")
    stepper.discard()
    if ours is not None and "optimizer" in parts:
        driver.together("load_checkpoint", lambda _: None)
        job.load(ours)
        job.extra.pop("client", None)
        taken = {"updates": position["updates"], "groups": position["groups"]}
    else:
        driver.interlude("load_checkpoint", fill)
        taken = {"updates": 0}
    # As in stock, the loader stays where it is: the script may have its own way to skip ahead.
    stepper.go_to(taken | {part: position[part] for part in ("counters", "scheduler") if part in parts})
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    if ours is None and "optimizer" in parts:
        if "scheduler" in parts and position["scheduler"] and engine.lr_scheduler is not None:
            _take_rates_from_scheduler(engine)
        if driver.job.is_leader:
            driver.warn(f"{folder} is a stock checkpoint: its weights are loaded, and the optimizer starts afresh")
    stepper.record()
    return client


def _take_rates_from_scheduler(engine: DeepSpeedEngine) -> None:
    """Stock keeps the present rates with the optimizer's state, which we do not read."""
    scheduler = engine.lr_scheduler
    rates = scheduler.state_dict().get("_last_lr") or getattr(scheduler, "get_lr", list)()
    for group, rate in zip(engine.optimizer.param_groups, rates, strict=False):
        group["lr"] = rate


def _manifest(folder: Path, checksums: bool) -> Manifest:
    try:
        manifest = read_manifest(folder)
        if checksums:
            verify(folder, manifest)
    except DamagedCheckpointError as error:
        raise InputError(f"cannot load {folder}: {error}") from None
    if "counters" not in manifest.progress.extra:
        raise InputError(f"{folder} was not written by a DeepSpeed script")
    return manifest


class _WeightsOnly(CheckpointReader):
    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        return super().read(tensor, field, units) if field == WEIGHT else None
