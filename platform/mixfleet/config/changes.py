"""What `serve deploy` would do to each application."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from mixfleet.config.serve_file import digest_of

Change = Literal["add", "restart", "retune", "keep", "delete"]


class Fingerprint(NamedTuple):
    """Digests alone, since a config may hold secrets."""

    args: str
    code: str
    """Of the other keys whose change restarts an application."""
    settings: str


def fingerprint(app: Mapping[str, Any]) -> Fingerprint:
    code = [app.get("import_path"), app.get("runtime_env") or {}, app.get("autoscaling_policy")]
    return Fingerprint(digest_of(app.get("args") or {}), digest_of(code), digest_of(app.get("deployments") or []))


def changes(document: Mapping[str, Any], deployed: Mapping[str, Fingerprint]) -> dict[str, Change]:
    found: dict[str, Change] = {}
    for app in document["applications"]:
        new, old = fingerprint(app), deployed.get(name := str(app.get("name", "default")))
        found[name] = "add" if not old else "restart" if new[:2] != old[:2] else "keep" if new == old else "retune"
    return found | {name: "delete" for name in deployed if name not in found}
