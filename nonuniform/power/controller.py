"""Power boost in a running job: more power for a damaged domain's survivors, then the batch that they earn."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from nonuniform.comm import gpu
from nonuniform.config.schema import Power
from nonuniform.partition.boost import allot_power
from nonuniform.partition.layout import Floats, Ints
from nonuniform.partition.plan import Plan
from nonuniform.partition.workload import SharePlanner, by_team

_NOISE = 0.02
"""A smaller change in a TP group's measured speed does not move the batch."""


def gpu_uuid(device: torch.device) -> str | None:
    """NVML numbers GPUs without regard to CUDA_VISIBLE_DEVICES, so only the UUID is safe."""
    return gpu.visible()[device.index] if device.type == "cuda" else None


class PowerLimit:
    """The limit of this rank's own GPU. Changes happen in the background, through a keeper process."""

    def __init__(self, device: torch.device, dry_run: bool, report: Callable[..., None]) -> None:
        """`report` takes the fields of a `power` event."""
        self._device, self._dry_run, self._report = device, dry_run, report
        self._thread = ThreadPoolExecutor(1, "nonuniform.power")
        self._factor = 1.0
        self._keeper: subprocess.Popen[bytes] | None = None

    def ask(self, factor: float) -> None:
        """Ask for `factor` times the usual limit. 1 restores it."""
        if factor != self._factor:
            self._factor = factor
            self._thread.submit(self._change, factor)

    def _change(self, factor: float) -> None:
        if (keeper := self._keeper) is not None:
            self._keeper = None
            keeper.communicate(b"\n")
            if keeper.returncode:
                return self._tell("refused", factor, "the limit could not be restored; use nvidia-smi -pl")
            self._tell("restored", 1.0, "the limit is back where it was")
        if factor > 1:
            status, message = self._raise(factor)
            self._tell(status, factor, message)

    def _tell(self, status: str, factor: float, message: str) -> None:
        self._report(status=status, factor=factor, message=message)

    def _raise(self, factor: float) -> tuple[str, str]:
        if (uuid := gpu_uuid(self._device)) is None:
            return "dry_run" if self._dry_run else "refused", "this rank is not on a GPU"
        request = json.dumps([os.getpid(), uuid, factor, self._dry_run])
        try:
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "nonuniform.power.daemon", request],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # A failed worker's whole process group is killed.
            )
        except OSError as error:
            return "refused", f"the limit's keeper could not start: {error}"
        assert keeper.stdout is not None
        status, message = json.loads(keeper.stdout.readline() or '["refused", "the limit\'s keeper failed"]')
        if status == "boosted":
            self._keeper = keeper
        else:
            keeper.communicate()
        return status, message


class Boost:
    """Every rank has the same figures, and so comes to the same powers and speeds without a message."""

    _gain: Floats
    """[teams, stages, replicas]: the measured speed of each TP group's boosted ranks, over their stage's others."""

    def __init__(self, planner: SharePlanner, settings: Power, rank: int, limit: PowerLimit) -> None:
        self._planner, self._settings, self._rank, self._limit = planner, settings, rank, limit
        self._layout = planner.planner.layout
        self._ranks = by_team(self._layout, np.arange(self._layout.world))
        self.restart()

    def restart(self) -> None:
        """A new generation may have newcomers, who have measured nothing. The limit stays until `aim`."""
        self._plan: Plan | None = None
        self._power, self._needed = np.ones(self._layout.world), np.ones(self._ranks.shape[:3])
        self._forget()

    def aim(self, plan: Plan, members: Ints) -> None:
        """Ask for the power that this rank needs under `plan`."""
        settings, layout = self._settings, self._layout
        if not settings.boost or plan is self._plan:
            return
        needed, of_ranks = self._planner.needed_speed(plan), np.ones(layout.world)
        of_ranks[self._ranks] = needed[..., None]
        power = allot_power(
            np.where(plan.speeds > 0, of_ranks, 1) ** (1 / settings.speed_exponent),
            np.bincount(members, minlength=layout.world),
            layout.domain,
            1,
            settings.max_power,
            settings.domain_budget,
        )
        if not np.array_equal(power, self._power):
            self._forget()
        self._plan, self._power, self._needed = plan, power, needed
        self._limit.ask(float(power[self._rank]))

    @property
    def gain(self) -> Floats | None:
        """[teams, stages, replicas]: the speed that power has bought, up to what is needed. None if it is nothing."""
        return np.minimum(self._gain, self._needed) if self._settings.boost and (self._gain > 1).any() else None

    def observe(self, seconds: Floats, work: Floats) -> bool:
        """Take a committed step's [world] figures. True if the speeds have changed."""
        boosted, busy = self._power > 1, (work > 0) & (seconds > 0)
        if self._plan is None or self._settings.dry_run or not boosted.any():
            return False
        busy &= self._plan.speeds > 0
        if not (busy & ~boosted).any():
            return False  # Nobody to compare with, or to keep pace with.
        rate = np.divide(work, seconds * self._plan.speeds, out=np.full(len(work), np.inf), where=busy)
        gains = np.where(busy, 1.0, np.inf)
        for stage in np.unique(self._layout.stage[boosted]):  # Stages run different layers, at different rates.
            here = busy & (self._layout.stage == stage)
            if (here & ~boosted).any():
                gains[here & boosted] = rate[here & boosted] / np.median(rate[here & ~boosted])
        slowest = gains[self._ranks].min(axis=3)
        self._window.append(np.where(np.isfinite(slowest), slowest, 1))
        if len(self._window) < self._settings.measure_steps:
            return False
        gain = np.maximum(np.median(self._window, axis=0), 1)
        self._window.clear()
        changed = np.abs(gain - self._gain) > _NOISE
        self._gain = np.where(changed, gain, self._gain)
        return bool(changed.any())

    def _forget(self) -> None:
        self._gain = np.ones(self._ranks.shape[:3])
        self._window: list[Floats] = []
