"""Drain this host, and stop its nodes."""

import contextlib
import multiprocessing
import time

import psutil

from mixfleet.cli.live import ask_through_ray
from mixfleet.cli.output import News, print_findings, say
from mixfleet.cluster.client import head_answers
from mixfleet.cluster.record import ClusterRecord
from mixfleet.errors import MixfleetError
from mixfleet.status import HostWork

_POLL_S = 0.5
_WATCH_S = 2


def stop_nodes(record: ClusterRecord | None, drain: bool) -> None:
    if record is None or (keeper := record.keeper) is None:
        say("No node of mixfleet's is running here.")
        return
    if drain:
        # A process that has joined Ray would wait for days if the head went, as when a whole fleet shuts down.
        draining = multiprocessing.get_context("fork").Process(target=_drain, args=(record.nodes[0].host,), daemon=True)
        draining.start()
        while draining.is_alive():
            draining.join(_WATCH_S)
            if draining.is_alive() and not head_answers(record.address):
                print_findings((), ["The head has gone. Stopping without a drain."])
                draining.kill()
                draining.join()
    with contextlib.suppress(psutil.Error):
        keeper.terminate()
    while record.keeper:
        time.sleep(0.1)
    say("Stopped.")


def _drain(host: str) -> None:
    news = News()
    work: HostWork
    try:
        while (work := ask_through_ray("leave", host)).left:
            print_findings((), (f"{finding}." for finding in work.findings))
            news.tell(work.left)
            time.sleep(_POLL_S)
    except MixfleetError as error:
        print_findings((), [f"{error} Stopping without a drain."])
