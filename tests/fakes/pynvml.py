"""Stands in for the NVML bindings, when this folder is on PYTHONPATH.

FAKE_NVML names a JSON file: {"driver": ..., "cards": [...]}. An engine claims memory on a card by
writing {uuid: bytes} to a file named for its process id, in the folder beside that file.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

NVML_TEMPERATURE_GPU = 0


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


class NVMLError_DriverNotLoaded(NVMLError):
    pass


def _host():
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def _reading(card, key):
    if card.get(key) is None:
        raise NVMLError("Not Supported")
    return card[key]


def _holders(card):
    held = {int(pid): used for pid, used in card.get("processes", {}).items()}
    for claim in Path(os.environ["FAKE_NVML"]).with_suffix(".claims").glob("*"):
        used = json.loads(claim.read_text() or "{}").get(card["uuid"])
        if used is not None and Path("/proc", claim.name).exists():
            held[int(claim.name)] = used
    return held


def nvmlInit():
    if "failure" in _host():
        raise NVMLError(_host()["failure"])


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return _host()["driver"]


def nvmlDeviceGetCount():
    return len(_host()["cards"])


def nvmlDeviceGetHandleByIndex(index):
    card = _host()["cards"][index]
    if card.get("lost"):
        raise NVMLError("GPU is lost")
    return card


def nvmlDeviceGetCudaComputeCapability(card):
    return divmod(card["sm"], 10)


def nvmlDeviceGetUUID(card):
    return card["uuid"]


def nvmlDeviceGetName(card):
    return card["name"]


def nvmlDeviceGetMemoryInfo(card):
    return SimpleNamespace(total=_reading(card, "memory_mib") << 20, used=(400 << 20) + sum(_holders(card).values()))


def nvmlDeviceGetMigMode(card):
    return [int("slices" in card)] * 2


def nvmlDeviceGetMaxMigDeviceCount(card):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(card, index):
    return _reading(dict(enumerate(card["slices"])), index)


def nvmlDeviceGetComputeRunningProcesses(card):
    holders = {} if _host().get("hides_pids") else _holders(card)
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in holders.items()]


def nvmlDeviceGetCurrentClocksThrottleReasons(card):
    return card.get("throttle", 0)


def nvmlDeviceGetCurrPcieLinkWidth(card):
    return card.get("link", 16)


def nvmlDeviceGetMaxPcieLinkWidth(card):
    return 16


def nvmlDeviceGetHandleByUUID(uuid):
    return next(card for card in _host()["cards"] if card["uuid"] == uuid)


def nvmlDeviceGetPowerUsage(card):
    return 1000 * _reading(card, "watts")


def nvmlDeviceGetTotalEnergyConsumption(card):
    return int(nvmlDeviceGetPowerUsage(card) * time.monotonic())


def nvmlDeviceGetTemperature(card, sensor):
    return _reading(card, "celsius")
