"""`mixfleet pull`."""

import time
from typing import Annotated

import typer

from mixfleet.checkpoints.download import Files, download
from mixfleet.cli.claims import Config, Sources, claims_of, live_fleet
from mixfleet.cli.live import NoGateway, operate
from mixfleet.cli.output import DEFAULT_URL, AsJson, News, Url, print_findings, print_json, say
from mixfleet.config.serve_file import ServeFile, read_serve_file
from mixfleet.errors import MixfleetError
from mixfleet.scheduling.plan import make_plan
from mixfleet.status import DownloadStatus

_POLL_S = 0.5
_TELL_S = 5


def pull(
    config: Config,
    here: Annotated[bool, typer.Option("--here", help="Download all of it to this host, with no fleet.")] = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Download a config's weights to the hosts that would use them."""
    file = read_serve_file(config)
    if here:
        _pull_here(file, as_json)
        return
    try:
        fleet = live_fleet(url)
    except NoGateway as error:
        raise MixfleetError(f"{error} To download to this host alone, give --here.") from None
    plan = make_plan(claims_of(file.models, fleet, Sources(url)), fleet)
    errands = list({(files, placement.pool.name): None for placement in plan.placements for files in placement.files})
    news, told = News(), 0.0
    while True:
        downloads = operate(url, "POST", "pull", list[DownloadStatus], body=errands)
        ended = all(each.done or each.failure for each in downloads)
        if not as_json and (ended or time.monotonic() - told > _TELL_S):
            news.tell([str(each) for each in downloads if not each.failure])
            told = time.monotonic()
        if ended:
            break
        time.sleep(_POLL_S)
    problems = [*plan.problems, *(f"{each}." for each in downloads if each.failure)]
    if as_json:
        print_json({"downloads": downloads, "problems": problems})
    else:
        print_findings(problems, ())
        if not downloads and not problems:
            say("There is nothing to download: its engines are simulated.")
    raise typer.Exit(int(bool(problems)))


def _pull_here(file: ServeFile, as_json: bool) -> None:
    sources = Sources()
    wanted: list[Files] = [
        sources.checkpoint(entry.source, entry.revision) for model in file.models for entry in model.args.checkpoints
    ]
    wanted += [sources.adapter(name, source) for model in file.models for name, source in model.args.adapters.items()]
    paths = {files.source: str(download(files)) for files in wanted}
    if as_json:
        print_json({"paths": paths})
        return
    for source, path in paths.items():
        say(f"{source} is in {path}")
