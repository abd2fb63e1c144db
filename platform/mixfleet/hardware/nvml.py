"""The one place that calls NVML."""

import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pynvml

from mixfleet.hardware.catalog import known_card
from mixfleet.hardware.pools import Card, Host, split_mig

_KERNEL_VERSION = Path("/proc/driver/nvidia/version")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# Bits of nvmlClocksEventReasons that mean trouble. Idle and power-cap slowdowns are ordinary.
_SLOWDOWNS = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}


@dataclass(frozen=True)
class CardState:
    """What a card is doing. None stands for a reading that the card does not give."""

    used_mib: int | None = None
    processes: dict[int, int | None] | None = None
    throttled_by: tuple[str, ...] = ()
    link_width: int | None = None
    max_link_width: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None


@dataclass(frozen=True)
class Reading:
    host: Host
    states: dict[str, CardState] = field(default_factory=dict)
    unreadable: tuple[str, ...] = ()
    failure: str | None = None


def read_host(visible: str | None = None) -> Reading:
    """Read this host's cards. `visible` narrows them as CUDA_VISIBLE_DEVICES does."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", socket.gethostname().partition(".")[0])[:57].strip("_-")
    cards, states, unreadable = [], {}, []
    try:
        with _session():
            driver = pynvml.nvmlSystemGetDriverVersion()
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    for card, state in _read_device(index, visible):
                        cards.append(card)
                        states[card.uuid] = state
                except pynvml.NVMLError as error:
                    unreadable.append(f"card {index}: {error}")
    except pynvml.NVMLError as error:
        absent = isinstance(error, pynvml.NVMLError_LibraryNotFound | pynvml.NVMLError_DriverNotLoaded)
        return Reading(Host(name, None, ()), failure=None if absent and not _has_nvidia_card() else str(error))
    return Reading(Host(name, driver, tuple(cards)), states, tuple(unreadable))


def read_visible_cards() -> Reading:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    reading = read_host(visible)
    return Reading(reading.host) if visible in ("", "-1") else reading


def open_kernel_modules() -> bool | None:
    """None where the kernel does not say, as under WSL."""
    return "Open Kernel Module" in _KERNEL_VERSION.read_text() if _KERNEL_VERSION.exists() else None


@contextmanager
def energy_counters(cards: Iterable[str]) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a function that reads joules since the driver loaded. MIG slices and cards before Volta have none."""
    with _session():
        handles = {card: _optional(pynvml.nvmlDeviceGetHandleByUUID, card) for card in cards if card.startswith("GPU-")}

        def read() -> dict[str, float]:
            found = {card: _optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, h) for card, h in handles.items() if h}
            return {card: millijoules / 1000 for card, millijoules in found.items() if millijoules is not None}

        yield read


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _optional(read: Callable[..., Any], *args: Any) -> Any:
    try:
        return read(*args)
    except pynvml.NVMLError:
        return None


def _read_device(index: int, visible: str | None) -> Iterator[tuple[Card, CardState]]:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
    parent = pynvml.nvmlDeviceGetUUID(device)
    for handle in _slices(device):
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if visible is not None and not _listed(visible, index, (uuid, parent)):
            continue
        name = pynvml.nvmlDeviceGetName(handle)
        known = known_card(split_mig(name)[0])
        if known and handle is device:
            memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        else:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        memory_mib = known.memory_mib if known and memory is None else memory.total >> 20
        yield Card(uuid, name, major * 10 + minor, memory_mib), _read_state(device, handle, memory)


def _slices(device: Any) -> list[Any]:
    """A card in MIG mode can be used only through its slices."""
    mode = _optional(pynvml.nvmlDeviceGetMigMode, device)
    if not mode or not mode[0]:
        return [device]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device))
    handles = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, device, slot) for slot in slots)
    return [handle for handle in handles if handle is not None]


def _listed(visible: str, index: int, uuids: tuple[str, str]) -> bool:
    entries = [entry.strip() for entry in visible.split(",") if entry.strip()]
    return any(entry == str(index) or uuid.startswith(entry) for entry in entries for uuid in uuids)


def _read_state(device: Any, handle: Any, memory: Any) -> CardState:
    running = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, device) or 0
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    return CardState(
        power_w=None if milliwatts is None else milliwatts / 1000,
        temperature_c=_optional(pynvml.nvmlDeviceGetTemperature, device, pynvml.NVML_TEMPERATURE_GPU),
        used_mib=None if memory is None else memory.used >> 20,
        processes=None if running is None else {process.pid: process.usedGpuMemory for process in running},
        throttled_by=tuple(sorted({cause for bit, cause in _SLOWDOWNS.items() if reasons & bit})),
        link_width=_optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, device),
        max_link_width=_optional(pynvml.nvmlDeviceGetMaxPcieLinkWidth, device),
    )


def _has_nvidia_card() -> bool:
    """Tells a host with no GPU from one whose driver is missing."""
    return any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03"
        for device in _PCI_DEVICES.glob("*")
    )
