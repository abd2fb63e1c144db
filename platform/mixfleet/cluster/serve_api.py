"""Serve's REST API, which the stock `serve` command uses too."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import requests

from mixfleet.errors import ConfigError, MixfleetError


class ServeApi:
    def __init__(self, environment: Mapping[str, str]) -> None:
        """`environment` holds Ray's variables for the dashboard's address and the token."""
        self._url = f"{environment.get('RAY_DASHBOARD_ADDRESS') or 'http://127.0.0.1:8265'}/api/serve/applications/"
        self._session = requests.Session()
        self._session.trust_env = False
        path = environment.get("RAY_AUTH_TOKEN_PATH")
        if token := environment.get("RAY_AUTH_TOKEN") or (path and Path(path).read_text()):
            self._session.headers["Authorization"] = f"Bearer {token.strip()}"

    @classmethod
    def of_this_cluster(cls) -> "ServeApi":
        return cls(os.environ)

    def deploy(self, document: dict[str, Any]) -> None:
        self._call("PUT", document)

    def applications(self) -> dict[str, Any]:
        applications: dict[str, Any] = self._call("GET").json()["applications"]
        return applications

    def config(self) -> dict[str, Any]:
        """What is deployed, as a config that would deploy it."""
        details = self._call("GET").json()
        apps = [app for app in details["applications"].values() if app["status"] != "DELETING"]
        options = {key: details[key] for key in ("proxy_location", "target_capacity") if details.get(key) is not None}
        http = {key: value for key in ("host", "port") if (value := (details.get("http_options") or {}).get(key))}
        configs = [config for app in apps if (config := app.get("deployed_app_config"))]
        return options | {"http_options": http, "applications": configs}

    def _call(self, method: str, document: Any = None) -> requests.Response:
        try:
            response = self._session.request(method, self._url, json=document, timeout=120)
        except requests.RequestException as error:
            raise MixfleetError(f"Ray's dashboard does not answer: {type(error).__name__}.") from None
        except TypeError as error:
            raise ConfigError(f"The config holds a value that Serve cannot take: {error}. Quote it.") from None
        if not response.ok:
            lines = [line.strip() for line in response.text.splitlines() if "further information" not in line]
            raise ConfigError(f"Serve refused the config: {' '.join(lines)[-500:]}")
        return response


def last_words(message: str) -> str:
    """What an application's status message says went wrong."""
    lines = message.strip().splitlines()
    return lines[-1] if "Traceback" in message else "\n".join(lines[1:] or lines)
