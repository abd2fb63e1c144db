"""Ask a live fleet, through its gateway."""

import os
import warnings
from typing import Any

from pydantic import TypeAdapter

from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.status import FleetStatus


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
        raise MixfleetError(
            f"No gateway answers at {url} ({type(error).__name__}). Start one with `mixfleet up`, or give --url."
        ) from None
    if not response.ok:
        error_body = document.get("error") if isinstance(document, dict) else None
        message = error_body["message"] if isinstance(error_body, dict) else f"{url} is not a mixfleet gateway."
        message += " Set MIXFLEET_API_KEY." if response.status_code == 401 else ""
        raise (MixfleetError if response.status_code >= 500 else ConfigError)(message)
    return document


def fleet_status(url: str, **options: Any) -> FleetStatus:
    return TypeAdapter(FleetStatus).validate_python(ask(url, "/status", **options))
