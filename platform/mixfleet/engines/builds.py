"""Ask an installed engine for its version and flags, so that a bad flag fails before a card is taken."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from mixfleet.engines.engine import Build, Engine
from mixfleet.engines.environment import engine_environment
from mixfleet.engines.kinds import ENGINES
from mixfleet.engines.process import output_of
from mixfleet.errors import ConfigError, suggest
from mixfleet.hardware.pools import Node
from mixfleet.scheduling.placement import Placement
from mixfleet.state import cache_dir, write_whole

_PROBE_TIMEOUT_S = 120
# Only where help text defines flags. Its prose mentions ones that are gone.
_FLAG_LINE = re.compile(r"^(?:[ │*]{0,4}-|usage:|\s+\[-).*", re.MULTILINE | re.IGNORECASE)
_FLAG = re.compile(r"(?<![\w-])--([a-z][\w-]*)")
_VERSION = re.compile(r"^(?:vllm |version:? )?v?(\d[\w.+-]*)(?: \((\w+)\))?\s*$", re.MULTILINE | re.IGNORECASE)
_FEWEST_FLAGS_IN_A_LIST = 3


def checked_build(placement: Placement, node: Node) -> Build:
    """This host's build of the placement's engine. Raises if it is missing, or lacks a flag in the config."""
    engine, args = ENGINES[placement.engine], placement.engine_args
    for flag in args.args.keys() & engine.reserved.keys():
        raise ConfigError(f"mixfleet sets --{flag} itself. Remove it from engine.args, and use {engine.reserved[flag]}")
    command = engine.find(args.command)
    if not engine.help_args or (placement.engine == "transformers" and not args.args):
        return Build(command)
    with _turn(command, args.env):
        build = _remembered(command, args.env)
        if build is None or _missing(placement, build):
            build = _probe(engine, command, args.env, node)
    if missing := _missing(placement, build):
        name = f"{placement.engine} {build.version or ''}".strip()
        hint = suggest(missing[0], build.flags or ()) or " Remove it from engine.args, or use a build that has it."
        raise ConfigError(f"{name} at {command[0]} has no flag --{', --'.join(missing)}.{hint}".rstrip("."))
    return build


def probed_build(engine: Engine, node: Node) -> Build:
    """Asked afresh, since a build may have been upgraded in place."""
    return _probe(engine, engine.find(), {}, node)


def forget(placement: Placement, build: Build) -> None:
    """For when the engine behind an unchanged command turns out to be another."""
    _memo(build.command, placement.engine_args.env).unlink(missing_ok=True)


def _missing(placement: Placement, build: Build) -> list[str]:
    def known(flag: str) -> bool:
        # vLLM accepts --no-enable-x and --no-disable-x without listing them.
        return build.has(flag) or (flag.startswith(("no-enable-", "no-disable-")) and build.has(flag[3:]))

    return [flag for flag in placement.engine_args.args if not known(flag)]


def _memo(command: tuple[str, ...], env: dict[str, str]) -> Path:
    changed = [os.stat(word).st_mtime_ns for word in command if os.path.isfile(word)]
    return cache_dir() / "builds" / hashlib.sha256(repr((command, changed, env)).encode()).hexdigest()


@contextmanager
def _turn(command: tuple[str, ...], env: dict[str, str]) -> Iterator[None]:
    """Models that are deployed together then share one probe, which takes vLLM many seconds."""
    lock = _memo(command, env).with_suffix(".lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _remembered(command: tuple[str, ...], env: dict[str, str]) -> Build | None:
    try:
        version, flags = json.loads(_memo(command, env).read_bytes())
    except (OSError, ValueError):
        return None
    return Build(command, version, frozenset(flags))


def _probe(engine: Engine, command: tuple[str, ...], extra: dict[str, str], node: Node) -> Build:
    # vLLM cannot print its help unless it sees a card. Printing takes none of the card's memory.
    env = engine_environment(node.cards[:1], extra | {"NO_COLOR": "1", "COLUMNS": "400"}, node.driver)

    def run(args: tuple[str, ...]) -> str:
        return (output_of([*command, *args], env, _PROBE_TIMEOUT_S) or "") if args else ""

    with ThreadPoolExecutor() as threads:
        help_text, version_text = threads.map(run, (engine.help_args, engine.version_args))
    flags = {flag.replace("_", "-") for line in _FLAG_LINE.findall(help_text) for flag in _FLAG.findall(line)}
    found = _VERSION.search(version_text)
    version = "-".join(filter(None, found.groups())) if found else None
    if len(flags) < _FEWEST_FLAGS_IN_A_LIST:
        return Build(command, version)
    write_whole(_memo(command, extra), json.dumps([version, sorted(flags)]).encode())
    return Build(command, version, frozenset(flags))
