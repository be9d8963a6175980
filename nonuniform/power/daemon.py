"""A process that raises one GPU's power limit, and puts it back when its worker lets go or is gone.

It is apart from the worker so that the limit comes back after a SIGKILL too. It answers in one line of JSON.
"""

import contextlib
import json
import os
import select
import signal
import sys
from collections.abc import Iterator
from typing import Any

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def raised_limit(nvml: Any, uuid: str, factor: float, dry_run: bool) -> Iterator[tuple[str, str]]:
    """Gives the status and a message. NVML counts in milliwatts."""
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
    usual = nvml.nvmlDeviceGetPowerManagementLimit(gpu)
    limit = min(int(usual * factor), nvml.nvmlDeviceGetPowerManagementLimitConstraints(gpu)[1])
    change = f"the limit of {uuid} from {usual / 1e3:.0f} W to {limit / 1e3:.0f} W"
    # Counted rather than compared, since a container's process ids are not the driver's.
    if len(nvml.nvmlDeviceGetComputeRunningProcesses(gpu)) > 1:
        yield "refused", f"{uuid} is shared with another process"
    elif limit <= usual:
        yield "refused", f"{uuid} is already at its highest limit, {usual / 1e3:.0f} W"
    elif dry_run:
        yield "dry_run", f"would raise {change}"
    else:
        nvml.nvmlDeviceSetPowerManagementLimit(gpu, limit)
        try:
            yield "boosted", f"raised {change}"
        finally:
            if nvml.nvmlDeviceGetPowerManagementLimit(gpu) == limit:  # Else an operator has set their own.
                nvml.nvmlDeviceSetPowerManagementLimit(gpu, usual)


def _answer(status: str, message: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps([status, message]).encode() + b"\n")


def _main(worker: int, uuid: str, factor: float, dry_run: bool) -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        import pynvml
    except ImportError:
        return _answer("refused", "NVML's bindings are missing; pip install nvidia-ml-py")
    status = None
    try:
        with raised_limit(pynvml, uuid, factor, dry_run) as (status, message):
            _answer(status, message)
            # The worker's own children may hold the pipe open, so its end is not the only sign.
            while status == "boosted" and not signals and os.getppid() == worker:
                if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                    break
    except pynvml.NVMLError as error:
        if status is None:
            return _answer("refused", f"NVML: {error}")
        sys.exit(f"warning: could not restore the power limit of {uuid} ({error}); use nvidia-smi -pl")


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
