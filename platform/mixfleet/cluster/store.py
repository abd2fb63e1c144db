"""What the head keeps, so that the deployed models outlive it.

Ray's own store brings back the very replicas, but holds pickles of one release. So the config is
kept beside it, and deployed again where that store is new.
"""

import shutil
import threading
import time
from pathlib import Path
from typing import Any

from mixfleet.cluster.serve_api import ServeApi
from mixfleet.errors import MixfleetError
from mixfleet.state import Stored, release, state_dir

_SAVE_S = 5
_HOSTS_AWAITED_S = 1800


class HeadStore:
    def __init__(self, folder: Path) -> None:
        self._ray = folder / "store" / release()
        self._config = Stored(state_dir() / "deployed.json", "config", dict[str, Any])
        self._saved = self._config.read()
        for other in self._ray.parent.glob("*"):
            if other != self._ray:
                shutil.rmtree(other)
        self._ray.mkdir(parents=True, exist_ok=True)

    @property
    def environment(self) -> dict[str, str]:
        return {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(self._ray)}

    def follow(self, api: ServeApi) -> None:
        threading.Thread(target=self._follow, args=(api,), daemon=True).start()

    def _follow(self, api: ServeApi) -> None:
        restored = self._ray / "restored"
        while True:
            try:
                if not restored.exists():
                    if self._saved and self._saved["applications"] and not api.applications():
                        self._restore(api, self._saved)
                    restored.touch()
                time.sleep(_SAVE_S)
                self._save(api)
            except MixfleetError as error:
                print(f"The deployed config is not kept just now: {error}", flush=True)
                time.sleep(_SAVE_S)

    def _restore(self, api: ServeApi, config: dict[str, Any]) -> None:
        """A build may fail for want of a host that is still booting. Deploying again reruns only those that failed."""
        deadline = time.monotonic() + _HOSTS_AWAITED_S
        api.deploy(config)
        while time.monotonic() < deadline:
            time.sleep(_SAVE_S)
            unbuilt = [app["status"] for app in api.applications().values() if not app["deployments"]]
            if not unbuilt or api.config()["applications"] != config["applications"]:
                return
            if "DEPLOY_FAILED" in unbuilt:
                api.deploy(config)

    def _save(self, api: ServeApi) -> None:
        """An application that has not built leaves its last config that did."""
        config = api.config()
        built = {name for name, app in api.applications().items() if app["deployments"]}
        earlier = {app["name"]: app for app in self._saved["applications"]} if self._saved else {}
        config["applications"] = [
            app if app["name"] in built else earlier.get(app["name"], app) for app in config["applications"]
        ]
        if config != self._saved:
            self._config.write(config)
            self._saved = config
