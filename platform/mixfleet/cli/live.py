"""Ask a live fleet, through its gateway."""

import os
from typing import Any

from pydantic import TypeAdapter

from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.status import FleetStatus


def ask(url: str, path: str, method: str = "GET", **options: Any) -> Any:
    import requests

    url = url.rstrip("/") if "://" in url else f"http://{url}"
    key = os.environ.get("MIXFLEET_API_KEY", "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # A proxy that is set for the Hub must not be sent a fleet's key.
    direct = {"http": "", "https": "", "all": ""}
    try:
        response = requests.request(method, url + path, headers=headers, proxies=direct, timeout=60, **options)
        document = response.json()
    except (requests.RequestException, ValueError) as error:
        raise MixfleetError(
            f"No gateway answers at {url} ({type(error).__name__}). Start one with `mixfleet up`, or give --url."
        ) from None
    if not response.ok:
        error_body = document.get("error") if isinstance(document, dict) else None
        message = error_body["message"] if isinstance(error_body, dict) else f"{url} is not a mixfleet gateway."
        raise (MixfleetError if response.status_code >= 500 else ConfigError)(message)
    return document


def fleet_status(url: str) -> FleetStatus:
    return TypeAdapter(FleetStatus).validate_python(ask(url, "/status"))
