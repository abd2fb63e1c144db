"""Serve's REST API, which the stock `serve` command uses too."""

from pathlib import Path
from typing import Any

import requests

from mixfleet.cluster.record import ClusterRecord
from mixfleet.errors import ConfigError, MixfleetError


class ServeApi:
    def __init__(self, record: ClusterRecord) -> None:
        self._url = f"{record.dashboard}/api/serve/applications/"
        self._session = requests.Session()
        self._session.trust_env = False
        token = Path(record.environment["RAY_AUTH_TOKEN_PATH"]).read_text().strip()
        self._session.headers["Authorization"] = f"Bearer {token}"

    def deploy(self, document: dict[str, Any]) -> None:
        self._call("PUT", document)

    def applications(self) -> dict[str, Any]:
        applications: dict[str, Any] = self._call("GET").json()["applications"]
        return applications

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
