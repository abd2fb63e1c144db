"""`mixfleet replan`."""

import time

import typer

from mixfleet.cli.live import fleet_status, operate
from mixfleet.cli.output import DEFAULT_URL, AsJson, Url, print_findings, print_json, say
from mixfleet.errors import MixfleetError

# The planner looks at Serve once a second.
_NOTICED_S = 2.5
_LONGEST_S = 300


def replan(url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Let deployed models use the pools that joined later. No engine restarts."""
    before = {model.name: model.pools for model in fleet_status(url).models}
    apps = operate(url, "POST", "replan", list[str])
    deadline = time.monotonic() + _LONGEST_S
    time.sleep(_NOTICED_S * bool(apps))
    while {*(fleet := fleet_status(url)).deploying, *fleet.updating}.intersection(apps):
        if time.monotonic() > deadline:
            raise MixfleetError("Serve is still building. `mixfleet status` follows it.")
        time.sleep(0.5)
    added = {m.name: pools for m in fleet.models if (pools := sorted({*m.pools} - {*before.get(m.name, ())}))}
    findings = [text for text in fleet.problems if "did not deploy" in text]
    findings += [text for text in fleet.warnings if "mixfleet replan" in text]
    if as_json:
        print_json({"added": added, "problems": findings})
    else:
        for name, pools in added.items():
            say(f"{name} may now use {', '.join(pools)}.")
        print_findings(findings, ())
        if not added and not findings:
            say("Every model may already use each pool that suits it.")
    raise typer.Exit(int(bool(findings)))
