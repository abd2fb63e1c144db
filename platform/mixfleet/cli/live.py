"""Ask a live fleet: through its gateway or, on one of its own hosts, through Ray."""

import os
import threading
import warnings
from typing import Any, TypeVar

import orjson
from pydantic import TypeAdapter

from mixfleet.cli.output import DEFAULT_URL
from mixfleet.cluster import client
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.status import FleetStatus

T = TypeVar("T")
_JOINING = threading.Lock()


class NoGateway(MixfleetError):
    pass


def base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def key_header(key: str | None = None) -> dict[str, str]:
    key = key or os.environ.get("MIXFLEET_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


def ask(url: str, path: str, method: str = "GET", key: str | None = None, **options: Any) -> Any:
    import requests

    url, headers = base_url(url), key_header(key)
    warnings.filterwarnings("ignore", "Unverified HTTPS request")
    # A proxy that is set for the Hub must not be sent a fleet's key.
    direct = {"http": "", "https": "", "all": ""}
    try:
        response = requests.request(method, url + path, headers=headers, proxies=direct, timeout=60, **options)
        document = response.json()
    except requests.exceptions.SSLError:
        raise ConfigError(
            f"The certificate of {url} is not trusted. Name its issuer's in REQUESTS_CA_BUNDLE."
        ) from None
    except (requests.RequestException, ValueError) as error:
        raise NoGateway(
            f"No gateway answers at {url} ({type(error).__name__}). Start one with `mixfleet up`, or give --url."
        ) from None
    if not response.ok:
        error_body = document.get("error") if isinstance(document, dict) else None
        message = error_body["message"] if isinstance(error_body, dict) else f"{url} is not a mixfleet gateway."
        message += " Set MIXFLEET_API_KEY." if response.status_code == 401 else ""
        raise (MixfleetError if response.status_code >= 500 else ConfigError)(message)
    return document


def operate(url: str, verb: str, name: str, kind: type[T], body: Any = None, **parameters: Any) -> T:
    """Call the planner's method of that name. `parameters` are in the order of its own."""
    try:
        answer = ask(url, f"/{name}", verb, params=parameters, data=body and orjson.dumps(body))
    except NoGateway:
        # Before the first deploy there is no gateway.
        if url != DEFAULT_URL or not client.has_nodes():
            raise
        answer = ask_through_ray(name, *([] if body is None else [body]), *parameters.values())
    return TypeAdapter(kind).validate_python(answer)


def fleet_status(url: str) -> FleetStatus:
    return operate(url, "GET", "status", FleetStatus)


def gateway_status(url: str, **options: Any) -> FleetStatus:
    return TypeAdapter(FleetStatus).validate_python(ask(url, "/status", **options))


def ask_through_ray(method: str, *args: Any) -> Any:
    with _JOINING:
        client.join()
    from mixfleet.serving.link import ask_planner

    return ask_planner(method, *args)
