"""Give this host another engine build while it serves."""

import os
import time

from mixfleet.cli.live import ask_through_ray
from mixfleet.cli.output import News, confirm, print_findings, say
from mixfleet.config.model import EngineKind
from mixfleet.engines.builds import checked_build, probed_build
from mixfleet.engines.choice import Choice, choices, choose
from mixfleet.engines.doctor import examine_host
from mixfleet.engines.engine import Build
from mixfleet.engines.kinds import ENGINES
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.hardware.pools import Node
from mixfleet.status import HostWork

_POLL_S = 0.5
# A replica's end and its successor's start reach the planner a moment apart.
_CALM_POLLS = 4


def change_engine(host: str, nodes: list[Node], kind: EngineKind, path: str | None, yes: bool) -> None:
    """A `path` of None stands for the build beside mixfleet."""
    engine = ENGINES[kind]
    present = choices().get(engine.program, Choice())
    affected, pausing = ask_through_ray("before_renewal", host, kind)
    os.environ[engine.variable] = path or engine.program
    build = probed_build(engine, nodes[0])
    faults = [str(finding) for finding in examine_host()[1] if finding.unusable in {c for n in nodes for c in n.cards}]
    for placement, node in affected:
        try:
            checked_build(placement, node)
        except MixfleetError as error:
            faults.append(f"{placement.model}: {error}.")
    if faults:
        print_findings(dict.fromkeys(faults), ())
        raise MixfleetError("The build failed its checks. Nothing was changed.")
    say(f"{_name(kind, build)} passed its checks.")
    risks = [
        f"{model}: it has one replica and no spare card, so its requests wait for the new one" for model in pausing
    ]
    confirm(risks, yes, "Nothing was changed.")
    choose(engine.program, Choice(path, present.path if path != present.path else present.before))
    if failures := _replace(host, kind, build):
        print_findings(failures, ())
        if path == present.path:
            raise MixfleetError("Its replicas do not start. To go back: mixfleet node --rollback")
        say("Going back.")
        choose(engine.program, present)
        os.environ[engine.variable] = present.path or engine.program
        print_findings(_replace(host, kind, probed_build(engine, nodes[0])), ())
        raise MixfleetError(f"Its replicas do not start, so {host} keeps its earlier build.")
    say(f"{host} runs {_name(kind, build)}. If requests show it to be slower, `mixfleet status` says so.")
    say("To go back: mixfleet node --rollback")


def last_change() -> tuple[EngineKind, str | None]:
    """The kind of engine, and the build before."""
    for program, choice in reversed(choices().items()):
        if choice.path != choice.before:
            return next(kind for kind, engine in ENGINES.items() if engine.program == program), choice.before
    raise ConfigError("This host has had no other engine build.")


def _replace(host: str, kind: str, build: Build) -> list[str]:
    """Returns how the build failed."""
    news, calm, afresh = News(), 0, True
    while calm < _CALM_POLLS:
        work: HostWork = ask_through_ray("renew", host, kind, build, afresh)
        if work.findings:
            return [f"{finding}." for finding in work.findings]
        news.tell(work.left)
        calm, afresh = 0 if work.left else calm + 1, False
        time.sleep(_POLL_S)
    return []


def _name(kind: str, build: Build) -> str:
    return " ".join(filter(None, (kind, build.version, "at", build.command[0])))
