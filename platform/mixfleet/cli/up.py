"""`mixfleet up`."""

import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mixfleet.checkpoints.download import download
from mixfleet.cli.claims import claims_of
from mixfleet.cli.host import usable_host
from mixfleet.cli.live import gateway_status
from mixfleet.cli.output import FleetFile, say
from mixfleet.cli.plan import print_placements
from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.keys import operator_secret
from mixfleet.config.serve_file import GATEWAY, MODEL, ServeFile, parse_serve_file, read_serve_file
from mixfleet.engines.kinds import ENGINES
from mixfleet.engines.process import free_port
from mixfleet.errors import ConfigError
from mixfleet.hardware.fleet_file import read_fleet_file
from mixfleet.hardware.pools import Node, nodes_of
from mixfleet.scheduling.fleet import fleet_of
from mixfleet.scheduling.plan import make_plan
from mixfleet.scheduling.support import BF16_SM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_REHEARSED_NODES = 32


def up(
    config: Annotated[Path | None, typer.Argument(help="A Serve config.")] = None,
    model: Annotated[str | None, typer.Option(metavar="SOURCE", help="With no config: serve this as `chat`.")] = None,
    fleet: FleetFile = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The gateway's port.")] = None,
) -> None:
    """Start a private cluster on this machine and serve until Ctrl-C. With --fleet, rehearse."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt)
    if config and model:
        raise ConfigError("Give a config or --model, not both.")
    try:
        file = read_serve_file(config) if config else None
        hosts = read_fleet_file(fleet) if fleet else [usable_host()]
        nodes = [node for host in hosts for node in nodes_of(host, described=bool(fleet))]
        if len(nodes) > _MOST_REHEARSED_NODES:
            raise ConfigError(f"A rehearsal holds {_MOST_REHEARSED_NODES} hosts at most. Use `mixfleet simulate`.")
        file = _with_gateway(file or _one_model(model, nodes), port)
        assert file.gateway
        file.gateway.with_full_paths().check_keys()
        file.gateway.with_full_paths().check_tls()
        if fault := file.gateway.port_fault():
            raise ConfigError(f"The gateway {fault.removesuffix('.')} with --port.")
        for host in set(file.gateway.hosts) - {node.host for node in nodes}:
            raise ConfigError(f"gateway: `hosts` names `{host}`, which is not among these hosts. Remove it.")
        _prepare(file, nodes)
        _serve(file, file.gateway, nodes)
    except KeyboardInterrupt:
        say("Stopped.")


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _one_model(source: str | None, nodes: list[Node]) -> ServeFile:
    checkpoint = {
        "source": source or DEFAULT_MODEL,
        "pool": "cpu" if all(n.pool.is_cpu for n in nodes) else None,
    }
    # The default model is stored as BF16, and is small enough to be safe in FP16 on a Turing card.
    only_turing = not source and all(node.pool.sm < BF16_SM for node in nodes) and not checkpoint["pool"]
    args = {"name": "chat", "checkpoints": [checkpoint], "allow_fallback": only_turing}
    app = {"name": "chat", "route_prefix": None, "import_path": MODEL, "args": args}
    return parse_serve_file({"applications": [app]}, "--model")


def _with_gateway(file: ServeFile, port: int | None) -> ServeFile:
    apps: list[dict[str, Any]] = [dict(app) for app in file.document["applications"]]
    if file.gateway is None:
        apps.insert(0, {"name": "gateway", "route_prefix": None, "import_path": GATEWAY})
    gateway = next(app for app in apps if app["import_path"].replace(".", ":") == GATEWAY)
    if port:
        gateway["args"] = (gateway.get("args") or {}) | {"port": port}
    document = {"proxy_location": "Disabled"} | file.document | {"applications": apps}
    return replace(file, document=document, gateway=GatewayArgs.parse(gateway.get("args"), "gateway"))


def _prepare(file: ServeFile, nodes: list[Node]) -> None:
    """Everything that can fail without a cluster fails before one is started."""
    fleet = fleet_of(nodes)
    plan = make_plan(claims_of(file.models, fleet), fleet)
    if plan.problems:
        raise ConfigError("\n".join(plan.problems))
    real = [placement for placement in plan.placements if placement.engine != "simulated"]
    for placement in real:
        try:
            ENGINES[placement.engine].find(placement.engine_args.command)
        except ConfigError as error:
            raise ConfigError(f"{placement.model}: {error}.") from None
    if plan.placements:
        print_placements(plan)
    for checkpoint in dict.fromkeys(p.checkpoint for p in real if p.checkpoint.location.commit):
        say(f"Fetching {checkpoint.source} ({checkpoint.weight_bytes / 1e9:.2f} GB)")
        download(checkpoint)


def _serve(file: ServeFile, gateway: GatewayArgs, nodes: list[Node]) -> None:
    from mixfleet.cli.progress import watch
    from mixfleet.cluster.launch import new_token, started
    from mixfleet.cluster.record import cluster_folder, running_in
    from mixfleet.cluster.serve_api import ServeApi
    from mixfleet.cluster.spec import ClusterSpec

    folder = cluster_folder(f"up-{gateway.port}")
    if running_in(folder):
        raise ConfigError(f"Another `mixfleet up` has port {gateway.port}. Stop it, or choose another with --port.")
    new_token(folder / "token")
    spec = ClusterSpec(folder, folder / "token", nodes, private=True, dashboard_port=free_port(), url=gateway.url)
    say(
        f"Starting Ray with {len(nodes)} node(s)"
        + (", as a rehearsal on described cards" if nodes[0].described else "")
    )
    with started(spec) as (record, keeper):
        say(f"Deploying. Logs are in {record.logs}")
        api = ServeApi(record.environment)
        api.deploy(file.document)
        ask = partial(gateway_status, gateway.url, key=operator_secret(spec.token), verify=False)
        watch(api, ask, gateway, [model.args.name for model in file.models], lambda: keeper.poll() is None)
