"""`mixfleet node`."""

import os
import re
import shlex
import signal
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mixfleet.cli.host import Engines, engine_kind, usable_host, use_engines
from mixfleet.cli.output import News, Yes, say
from mixfleet.cli.stop import stop_nodes
from mixfleet.cli.upgrade import change_engine, last_change
from mixfleet.cluster.client import head_answers
from mixfleet.cluster.launch import new_token, started
from mixfleet.cluster.record import cluster_folder, running_in
from mixfleet.cluster.spec import LAUNCHER_FILE, ClusterSpec
from mixfleet.config.model import EngineKind
from mixfleet.engines.choice import Choice, choices, choose
from mixfleet.engines.kinds import ENGINES
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.hardware.pools import nodes_of
from mixfleet.state import state_dir, write_whole

_POLL_S = 0.5
_RETRY_S = 2
_MOST_TOKEN_BYTES = 4096


def node(
    head: Annotated[bool, typer.Option("--head", help="Make this host the head.")] = False,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join the head at this address.")] = None,
    token: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="Keep this as the cluster's token; - reads stdin."),
    ] = None,
    engine: Engines = None,
    name: Annotated[str | None, typer.Option(help="This host's name in the fleet. By default, its own.")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The head's port.")] = 6379,
    ip: Annotated[str | None, typer.Option(help="This host's address, where it has several.")] = None,
    block: Annotated[bool, typer.Option("--block", help="Wait for the head, stay, and drain on SIGTERM.")] = False,
    launcher: Annotated[bool, typer.Option("--launcher", help="Under `ray up`: start the launcher's hosts.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Drain this host, and stop its nodes.")] = False,
    now: Annotated[bool, typer.Option("--now", help="With --stop: do not drain.")] = False,
    rollback: Annotated[bool, typer.Option("--rollback", help="Go back to this host's last engine build.")] = False,
    yes: Yes = False,
) -> None:
    """Check this host's cards, and start one Ray node for each kind. --engine alone changes a running host's build."""
    folder = cluster_folder("node")
    record = running_in(folder)
    changes_engine = bool(engine) and not (head or address)
    if head + bool(address) + stop + rollback + changes_engine != 1:
        raise ConfigError("Give one of --head, --address, --stop, --engine and --rollback.")
    if launcher and not (head and (Path.home() / LAUNCHER_FILE).is_file()):
        raise ConfigError(f"--launcher needs --head, and the ~/{LAUNCHER_FILE} that `ray up` writes.")
    use_engines(engine)
    builds: dict[EngineKind, str | None] = {engine_kind(path): str(path.absolute()) for path in engine or ()}
    if stop:
        stop_nodes(record, drain=not now)
    elif changes_engine or rollback:
        for kind, path in builds.items() or [last_change()]:
            if record:
                change_engine(record.nodes[0].host, record.nodes, kind, path, yes or rollback)
            else:
                _choose(kind, path)
                say(f"This host will run {path or 'the build beside mixfleet'} when its nodes start.")
    elif record:
        raise ConfigError("This host's nodes are running already. Stop them with `mixfleet node --stop`.")
    else:
        spec = ClusterSpec(folder, _token(token, head), [], port=port, ip=ip, attached=block, launcher=launcher)
        if address:
            spec = replace(spec, join=_reachable(address if ":" in address else f"{address}:{port}", wait=block))
        else:
            _check_free(port, "--port")
            _check_free(spec.dashboard_port, "")
        host = usable_host(name)
        for kind, path in builds.items():
            _choose(kind, path)
            del os.environ[ENGINES[kind].variable]
        _start(replace(spec, nodes=nodes_of(host)))


def _choose(kind: EngineKind, path: str | None) -> None:
    present = choices().get(program := ENGINES[kind].program, Choice())
    if path != present.path:
        choose(program, Choice(path, present.path))


def _token(given: typer.FileBinaryRead | None, head: bool) -> Path:
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or state_dir() / "token").absolute()
    if given:
        secret = given.read(_MOST_TOKEN_BYTES + 1).strip()
        if len(secret.split()) != 1 or not secret.isascii() or len(secret) > _MOST_TOKEN_BYTES:
            raise ConfigError("--token: found no token, which is one word. Give the file that the head names.")
        write_whole(path, secret)
    elif head and not path.exists():
        new_token(path)
    elif not path.is_file():
        raise ConfigError(f"This host lacks the cluster's token. Give the head's with --token, or copy it to {path}.")
    return path


def _start(spec: ClusterSpec) -> None:
    stopping = threading.Event()
    with started(spec) as (record, keeper):
        for each in spec.nodes:
            say(f"Started {each.pool.name}" + (f" with {len(each.cards)} card(s)" if each.cards else ""))
        if not spec.join:
            fetch = shlex.join(["ssh", record.address.rpartition(":")[0], "cat", str(spec.token)])
            say("\nTo add a host, run this there. It copies the cluster's token, and joins:")
            say(f"  {fetch} | mixfleet node --address {record.address} --token -")
            say('To deploy from this host:\n  eval "$(mixfleet env)" && serve deploy CONFIG')
        if spec.attached:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stopping.set())
            while keeper.poll() is None and not stopping.wait(_POLL_S):
                pass
            if stopping.is_set():
                stop_nodes(record, drain=True)
            elif keeper.returncode:
                raise MixfleetError(f"This host's nodes have stopped. See {spec.folder / 'keeper.log'}.")


def _reachable(address: str, wait: bool) -> str:
    if not re.fullmatch(r".+:\d{1,5}", address) or int(address.rpartition(":")[2]) > 65535:
        raise ConfigError(f"--address: `{address[:80]}` is not HOST:PORT.")
    news = News()
    while not head_answers(address):
        if not wait:
            raise ConfigError(f"No head answers at {address}. Check the address and the firewall.")
        news.tell([f"Waiting for the head at {address}"])
        time.sleep(_RETRY_S)
    return address


def _check_free(port: int, option: str) -> None:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        other = f", or choose another with {option}" if option else ""
        raise ConfigError(f"Port {port} is in use, perhaps by another Ray head. Stop what holds it{other}.") from None
