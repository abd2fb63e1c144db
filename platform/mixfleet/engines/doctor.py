"""Take the readings that the host checks judge, in the engine's own environment."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from mixfleet.engines.environment import engine_environment
from mixfleet.engines.kinds import ENGINES
from mixfleet.engines.process import output_of
from mixfleet.errors import ConfigError
from mixfleet.hardware import checks, cuda_probe, drivers, libcuda
from mixfleet.hardware.checks import Finding, Probe
from mixfleet.hardware.nvml import Reading, open_kernel_modules, read_visible_cards
from mixfleet.hardware.pools import Card, Host

NO_USABLE_CARD = "none of its cards can serve"
_PROBE_S = 120
_PROBE = TypeAdapter(Probe)


def examine_host() -> tuple[Host, list[Finding]]:
    """This host with only the cards that can serve, and what is wrong with it."""
    reading = read_visible_cards()
    findings = list(_findings(reading))
    unusable = {finding.unusable for finding in findings}
    cards = tuple(card for card in reading.host.cards if card.uuid not in unusable)
    if not cards and (reading.host.cards or reading.unreadable or reading.failure):
        findings.append(Finding("fault", reading.host.name, NO_USABLE_CARD))
    return replace(reading.host, cards=cards), findings


def examine_fleet(hosts: list[Host]) -> list[Finding]:
    findings: list[Finding] = []
    for host in hosts:
        findings += checks.check_driver(host, open_modules=None)
        findings += checks.check_cuda_version(host, host.driver, drivers.VLLM_WHEEL_CUDA)
        findings += [f for card in host.cards[:1] for f in checks.check_probe(host, card, Probe())]
    differing = drivers.differing_drivers({host.name: host.driver for host in hosts})
    return findings + [Finding("warning", "fleet", text.rstrip(".")) for text in differing]


def _findings(reading: Reading) -> Iterator[Finding]:
    host = reading.host
    if reading.failure:
        yield Finding(
            "fault",
            host.name,
            f"NVML failed: {reading.failure}",
            "Install the driver, or reboot after upgrading it",
        )
    for problem in reading.unreadable:
        yield Finding("fault", host.name, f"NVML cannot read {problem}", "Reset it or reboot, and read `dmesg`")
    if not host.cards or not host.driver:
        return
    yield from checks.check_driver(host, open_kernel_modules())
    for card in host.cards:
        state = reading.states[card.uuid]
        yield from checks.check_state(host, card, state, set(filter(_is_an_engine, state.processes or ())))
    env = engine_environment((), {})
    if found := libcuda.shadowing(host.driver, env):
        fix = "Engines are given the host's library instead; remove the old copy to fix other programs"
        yield Finding("fault", host.name, str(found), fix if found.host else "Remove it, and install the driver's own")
        env = libcuda.with_host_library(found, env) if found.host else env
    python = _engine_python()
    with ThreadPoolExecutor(4) as threads:
        probes = list(threads.map(lambda card: _probe(python, card, env), host.cards))
    for card, probe in zip(host.cards, probes, strict=True):
        yield from checks.check_probe(host, card, probe)
    seen = next(filter(None, probes), Probe())
    if seen.missing:
        yield Finding("warning", host.name, f"CUDA was not tried: {seen.missing}", "Engines need the driver's libcuda")
    if python is None:
        fix = "Install mixfleet's `gpu` extra, or name a build with --engine"
        yield Finding("warning", host.name, "found no vLLM whose Python could be asked about its build", fix)
    elif seen.torch and not seen.cuda:
        yield Finding("warning", host.name, f"the engine's PyTorch ({seen.torch}) has no CUDA", "Install a CUDA build")
    elif seen.cuda:
        library = next((library.version for library in libcuda.libraries(env)), None) or host.driver
        yield from checks.check_cuda_version(host, library, drivers.version(seen.cuda)[0])


def _is_an_engine(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # vLLM's workers overwrite their environment with their titles, so their leader is asked.
        return "MIXFLEET_POOL" in psutil.Process(os.getpgid(process.pid)).environ()
    return False


def _engine_python() -> str | None:
    """The Python that the first line of the engine's executable names, or else the one beside it."""
    try:
        executable = Path(ENGINES["vllm"].find()[0])
    except ConfigError:
        return None
    with executable.open("rb") as file:
        named = os.fsdecode(file.readline(512)).removeprefix("#!").strip()
    candidates = (named, str(executable.with_name("python")))
    return next((path for path in candidates if "python" in path and os.path.isfile(path)), None)


def _probe(python: str | None, card: Card, env: Mapping[str, str]) -> Probe | None:
    """Without the engine's own Python, only the driver is tried."""
    output = output_of(
        [python or sys.executable, "-c", Path(cuda_probe.__file__).read_text(), "torch" if python else ""],
        {**env, "CUDA_VISIBLE_DEVICES": card.uuid},
        _PROBE_S,
    )
    lines = [line for line in (output or "").splitlines() if line.startswith("{")]
    return _PROBE.validate_json(lines[-1]) if lines else None
