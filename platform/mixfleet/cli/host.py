"""`mixfleet inventory` and `mixfleet doctor`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
import yaml

from mixfleet.cli.output import AsJson, FleetFile, print_findings, print_json, say
from mixfleet.config.model import EngineKind
from mixfleet.engines.doctor import NO_USABLE_CARD, examine_fleet, examine_host
from mixfleet.engines.kinds import ENGINES
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.hardware.checks import Finding
from mixfleet.hardware.fleet_file import as_label, describe_host, read_fleet_file
from mixfleet.hardware.nvml import read_visible_cards
from mixfleet.hardware.pools import Host

Engines = Annotated[
    list[Path] | None, typer.Option("--engine", metavar="PATH", help="This host's vllm or llama-server.")
]


def engine_kind(path: Path) -> EngineKind:
    return "llama.cpp" if "llama" in path.name else "vllm"


def use_engines(paths: list[Path] | None) -> None:
    for path in paths or ():
        engine = ENGINES[engine_kind(path)]
        if not (path.is_file() and os.access(path, os.X_OK)):
            raise ConfigError(f"--engine: {path} is not an executable file. Name the build's `{engine.program}`.")
        os.environ[engine.variable] = str(path.absolute())


def inventory(as_json: AsJson = False) -> None:
    """Print this host as a fleet file."""
    reading = read_visible_cards()
    document = {"hosts": [describe_host(reading.host)]}
    if as_json:
        print_json(document)
    else:
        print(yaml.safe_dump(document, sort_keys=False), end="")
        for name in dict.fromkeys(card.pool.name for card in reading.host.cards) or ["cpu"]:
            print(f"# pool: {name}")
    if problems := [*filter(None, [reading.failure]), *reading.unreadable]:
        raise MixfleetError(f"NVML failed ({'; '.join(problems)}). Run `mixfleet doctor`.")


def doctor(fleet: FleetFile = None, engine: Engines = None, as_json: AsJson = False) -> None:
    """Say what is wrong with this host, or with a described fleet, and the fix."""
    if fleet:
        hosts = read_fleet_file(fleet)
        findings = examine_fleet(hosts)
    else:
        use_engines(engine)
        host, findings = examine_host()
        hosts = [host]
    if as_json:
        print_json({"findings": findings})
    else:
        _print(findings)
        cards = sum(len(host.cards) for host in hosts)
        if not findings:
            say(f"Nothing is wrong with {cards} card(s)." if cards else "There is no GPU here, so the pool is `cpu`.")
    raise typer.Exit(int(any(finding.severity == "fault" for finding in findings)))


def usable_host(name: str | None = None) -> Host:
    """This host, less the cards that cannot serve. One whose cards all fail is not passed off as a CPU host."""
    try:
        name = name if name is None else as_label(name)
    except ValueError as error:
        raise ConfigError(f"--name: {error}") from None
    host, findings = examine_host()
    _print(findings)
    if any(finding.problem == NO_USABLE_CARD for finding in findings):
        raise MixfleetError("No card can serve. Fix the above, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
    return replace(host, name=name or host.name)


def _print(findings: Iterable[Finding]) -> None:
    for finding in findings:
        text = [str(finding) + (" This card is left out." if finding.unusable else "")]
        print_findings(*((text, ()) if finding.severity == "fault" else ((), text)))
