"""Tell whoever ran `mixfleet up` what is happening, for as long as it runs."""

import json
import time
from collections.abc import Callable, Iterator

from mixfleet.api.operations import operations_for
from mixfleet.cli.output import News, print_findings, say
from mixfleet.cluster.serve_api import ServeApi, last_words
from mixfleet.config.gateway import GatewayArgs
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.status import FleetStatus, ModelStatus

_STARTING_POLL_S = 0.3
_SERVING_POLL_S = 3
_REMIND_S = 15
_EXAMPLES: dict[str, dict[str, object]] = {
    "generate": {"messages": [{"role": "user", "content": "Hello!"}]},
    "embed": {"input": "Hello!"},
    "rerank": {"query": "Hello!", "documents": ["Hi.", "Bye."]},
}


def watch(
    api: ServeApi, ask: Callable[[], FleetStatus], gateway: GatewayArgs, models: list[str], alive: Callable[[], bool]
) -> None:
    said: set[str] = set()
    announced, news, began = False, News(), time.monotonic()
    while alive():
        time.sleep(_SERVING_POLL_S if announced else _STARTING_POLL_S)
        if not announced:
            _raise_if_a_build_failed(api)
        try:
            fleet = ask()
        except MixfleetError:
            if not announced and (waited := int((time.monotonic() - began) / _REMIND_S) * _REMIND_S):
                news.tell([f"  gateway: starting ({waited} s)"])
            continue
        settled = [model for model in fleet.models if model.name in models and (model.ready or _given_up(model))]
        starting = len(settled) < len(models)
        if (
            not announced
            and not starting
            and models
            and not any(p.ready or m.ready for m in settled for p in m.placements)
        ):
            raise MixfleetError("\n".join(fleet.problems))
        news.tell(list(_progress(fleet)))
        print_findings((p for p in fleet.problems if p not in said), (w for w in fleet.warnings if w not in said))
        said = {*fleet.problems, *fleet.warnings}
        if not announced and not starting:
            announced = True
            _announce(gateway, [model for model in settled if model.ready])
    raise MixfleetError("The cluster has stopped by itself. Its logs are under mixfleet's state folder.")


def _raise_if_a_build_failed(api: ServeApi) -> None:
    for name, app in api.applications().items():
        if app["status"] == "DEPLOY_FAILED" and (not app["deployments"] or "gateway" in app["deployments"]):
            said = last_words(app["message"])
            raise ConfigError(said if said.startswith(name) else f"{name}: {said}")


def _given_up(model: ModelStatus) -> bool:
    return all(p.ready >= p.wanted or p.failing for p in model.placements) and any(p.failing for p in model.placements)


def _progress(fleet: FleetStatus) -> Iterator[str]:
    for app in fleet.deploying:
        if app != "gateway":
            yield f"  {app}: reading its checkpoints and checking its engine"
    for model in fleet.models:
        for placement in model.placements:
            for replica in placement.replicas:
                waited = 0 if replica.state == "ready" else int(replica.for_s / _REMIND_S) * _REMIND_S
                where = f"{placement.format} on {placement.pool}, replica {replica.id}"
                yield f"  {model.name}: {where}: {replica.state}" + (f" ({waited} s)" if waited else "")


def _announce(gateway: GatewayArgs, models: list[ModelStatus]) -> None:
    url, headers = gateway.url, "-H 'content-type: application/json'"
    headers += ' -H "Authorization: Bearer $MIXFLEET_API_KEY"' if gateway.keys else ""
    say(f"\nReady at {url}", "bold green")
    for model in models[:1]:
        if model.task in _EXAMPLES:
            body = json.dumps({"model": model.name, **_EXAMPLES[model.task]})
            say(f"  curl {url}{operations_for(model.task)[0].path} {headers} -d '{body}'")
    say("Ctrl-C stops everything.")
