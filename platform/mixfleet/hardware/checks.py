"""What is wrong with a host, and the fix. These judge readings, and take none."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mixfleet.hardware import drivers
from mixfleet.hardware.nvml import CardState
from mixfleet.hardware.pools import Card, Host, capability

TURING, BLACKWELL = 75, 100
_HELD_MIB = 1024
_OUT_OF_MEMORY = 2
_CUDA_ERRORS = {
    46: ("the card is busy, or in a mode that forbids its use", "Check `nvidia-smi -q -d COMPUTE`"),
    100: ("CUDA does not see the card", "Reset it or reboot, and look for Xid errors in `dmesg`"),
    802: ("the fabric manager is not running", "Start nvidia-fabricmanager"),
    803: (
        "libcuda does not match the kernel driver",
        "Reboot after a driver upgrade, or remove the old copy",
    ),
    804: ("a compat libcuda is in use, which this card does not allow", "Remove it, and upgrade the driver"),
}


@dataclass(frozen=True)
class Finding:
    severity: Literal["fault", "warning"]
    subject: str
    problem: str
    fix: str = ""
    unusable: str | None = None
    """The UUID of a card that cannot serve."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.problem}." + (f" {self.fix}." if self.fix else "")


@dataclass(frozen=True)
class Probe:
    """What the CUDA probe printed."""

    missing: str | None = None
    error: int = 0
    torch: str | None = None
    cuda: str | None = None
    architectures: Sequence[str] = ()


def _about(host: Host, card: Card) -> str:
    return f"{host.name}, {card.name} ({card.uuid})"


def check_driver(host: Host, open_modules: bool | None) -> Iterator[Finding]:
    branch = drivers.version(host.driver)[0] if host.driver else None
    for card in host.cards:
        found = None
        if branch and branch < (needed := drivers.branch_for(card)):
            found = (
                f"driver {host.driver} is too old for this card",
                f"Install driver {max(needed, 580)} or later",
            )
        elif branch and card.sm < TURING and branch > drivers.LAST_BRANCH_BEFORE_TURING:
            found = (
                f"driver {host.driver} has dropped this card",
                f"Install the {drivers.LAST_BRANCH_BEFORE_TURING} branch",
            )
        elif card.sm >= BLACKWELL and open_modules is False:
            found = (
                "Blackwell does not run on the proprietary kernel modules",
                "Install the open kernel modules (nvidia-open)",
            )
        elif card.sm < TURING and open_modules:
            found = (
                "cards before Turing do not run on the open kernel modules",
                "Install the proprietary ones",
            )
        if found:
            yield Finding("fault", _about(host, card), *found, unusable=card.uuid)
    capabilities = [card.sm for card in host.cards]
    if capabilities and min(capabilities) < TURING and max(capabilities) >= BLACKWELL:
        problem = "Blackwell needs the open kernel modules and cards before Turing the proprietary ones"
        yield Finding("fault", host.name, problem, "Put them in separate hosts")
    if branch and branch < drivers.SM_120_ATTENTION_NEEDS and any(120 <= sm < 130 for sm in capabilities):
        problem = f"vLLM's default attention kernel may not load on capability 12.0 with driver {host.driver}"
        yield Finding("warning", host.name, problem, f"If it fails, install driver {drivers.SM_120_ATTENTION_NEEDS}")


def check_cuda_version(host: Host, library: str | None, cuda: int) -> Iterator[Finding]:
    """`library` is the version of the libcuda in use, which a shim makes newer than the driver."""
    needed = drivers.CUDA_NEEDS.get(cuda, 0)
    if library and drivers.version(library)[0] < needed and any(card.sm >= TURING for card in host.cards):
        problem = f"driver {host.driver} is too old for the engine's CUDA {cuda}"
        yield Finding(
            "fault",
            host.name,
            problem,
            f"Install driver {needed} or later, or an engine built for an older CUDA",
        )


def check_state(host: Host, card: Card, state: CardState, own_pids: set[int]) -> Iterator[Finding]:
    about = _about(host, card)
    if state.throttled_by:
        yield Finding(
            "fault",
            about,
            f"it is throttled by {' and '.join(state.throttled_by)}",
            "Check its cooling and power",
        )
    if state.link_width and state.max_link_width and state.link_width < state.max_link_width:
        problem = f"its PCIe link is x{state.link_width}, of x{state.max_link_width}"
        yield Finding("fault", about, problem, "Reseat it, or move it to a wider slot")
    others = {pid: (used or 0) >> 20 for pid, used in (state.processes or {}).items() if pid not in own_pids}
    is_ours = bool(own_pids.intersection(state.processes or ()))
    held = sum(others.values()) if is_ours else max(sum(others.values()), state.used_mib or 0)
    if held > max(_HELD_MIB, card.memory_mib // 50):
        who = f"process {', '.join(map(str, others))}" if others else "another process"
        yield Finding(
            "fault",
            about,
            f"{who} already holds {held:,} MiB of its memory",
            "Stop it, or hide the card with CUDA_VISIBLE_DEVICES",
        )


def check_probe(host: Host, card: Card, probe: Probe | None) -> Iterator[Finding]:
    about = _about(host, card)
    if probe is None:
        yield Finding("fault", about, "CUDA hung or crashed on it", "Reset it or reboot, and read `dmesg`", card.uuid)
        return
    if probe.error and probe.error != _OUT_OF_MEMORY:
        meaning, fix = _CUDA_ERRORS.get(probe.error, ("CUDA cannot use it", "Reset it or reboot, and read `dmesg`"))
        yield Finding("fault", about, f"CUDA error {probe.error}: {meaning}", fix, card.uuid)
    if card.sm < TURING:
        yield Finding(
            "warning", about, "vLLM has dropped this card", "Give it GGUF checkpoints, which run on llama.cpp"
        )
    elif probe.architectures and not _has_code(probe.architectures, card.sm):
        built = ", ".join(probe.architectures)
        problem = f"the engine's build has no code for capability {capability(card.sm)}, only for {built}"
        yield Finding("fault", about, problem, "Install a newer build, and name it with `mixfleet node --engine`")


def _has_code(architectures: Sequence[str], sm: int) -> bool:
    """Machine code runs on later cards of its major version, and PTX on any later card. An `a` build is for one."""
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(architectures)):
        built = int(number)
        if built == sm or (
            built < sm and suffix != "a" and ((kind == "compute" and not suffix) or built // 10 == sm // 10)
        ):
            return True
    return False
