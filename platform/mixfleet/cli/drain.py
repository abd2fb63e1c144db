"""`mixfleet drain` and `mixfleet undrain`."""

import time
from typing import Annotated

import typer

from mixfleet.cli.live import fleet_status, operate
from mixfleet.cli.output import DEFAULT_URL, News, Url, Yes, confirm, say
from mixfleet.status import HostWork

Host = Annotated[str, typer.Argument(help="A host's name, as `status` shows it.")]
_POLL_S = 0.5


def drain(host: Host, yes: Yes = False, url: Url = DEFAULT_URL) -> None:
    """Move a host's replicas to other hosts, and return when it is empty. It stays so until `undrain`."""
    accepted: set[str] = set()

    def weigh(risks: list[str], otherwise: str) -> None:
        if new := [risk for risk in risks if risk not in accepted]:
            confirm(new, yes, otherwise)
            accepted.update(new)

    weigh(operate(url, "POST", "drain", HostWork, host=host, check=True).findings, "Nothing was changed.")
    news, force = News(), False
    while (work := operate(url, "POST", "drain", HostWork, host=host, check=False, force=force)).left:
        weigh(work.findings, f"It serves on, and {host} stays drained until `mixfleet undrain {host}`.")
        force = bool(work.findings)
        news.tell(work.left)
        time.sleep(_POLL_S)
    gateway = any(each.gateway for each in fleet_status(url).hosts if each.name == host)
    say(f"{host} is empty{', and its gateway still serves' * gateway}. To use it again: mixfleet undrain {host}")


def undrain(host: Host, url: Url = DEFAULT_URL) -> None:
    """Let replicas back onto a drained host."""
    operate(url, "POST", "undrain", type(None), host=host)
    say(f"{host} takes replicas again.")
