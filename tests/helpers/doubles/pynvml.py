"""A double of the NVML calls that power boost makes. Each GPU is a JSON file in $FAKE_NVML, named by UUID."""

import json
import os
from pathlib import Path


class NVMLError(Exception):
    pass


_ready = []


def nvmlInit():
    _ready.append(True)


def nvmlDeviceGetHandleByUUID(uuid):
    if not _ready:
        raise NVMLError("Uninitialized")
    if not (handle := Path(os.environ["FAKE_NVML"], uuid)).exists():
        raise NVMLError("Not Found")
    return handle


def nvmlDeviceGetPowerManagementLimit(handle):
    return json.loads(handle.read_text())["limits"][-1]


def nvmlDeviceGetPowerManagementLimitConstraints(handle):
    return [200_000, json.loads(handle.read_text())["highest"]]


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [object()] * json.loads(handle.read_text())["processes"]


def nvmlDeviceSetPowerManagementLimit(handle, limit):
    gpu = json.loads(handle.read_text())
    if not gpu["permitted"]:
        raise NVMLError("Insufficient Permissions")
    if not isinstance(limit, int) or not 200_000 <= limit <= gpu["highest"]:
        raise NVMLError("Invalid Argument")
    gpu["limits"].append(limit)
    draft = handle.with_suffix(".draft")
    draft.write_text(json.dumps(gpu))
    draft.replace(handle)
