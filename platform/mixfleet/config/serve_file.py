"""Find mixfleet's applications in a Serve config, without importing Ray."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.model import ModelArgs, parse_model_args
from mixfleet.config.parsing import load_yaml
from mixfleet.config.settings import Settings
from mixfleet.errors import ConfigError, suggest

MODEL, GATEWAY = "mixfleet:model", "mixfleet:gateway"
INGRESS = "model"

# Serve ignores keys that it does not know, so a misspelt one would be lost in silence.
_APPLICATION_KEYS = (
    *("name", "route_prefix", "import_path", "args", "deployments", "runtime_env", "logging_config"),
    *("host", "port", "autoscaling_policy", "external_scaler_enabled"),
)


@dataclass(frozen=True)
class ModelEntry:
    app: str
    args: ModelArgs
    settings: Settings


@dataclass(frozen=True)
class ServeFile:
    document: dict[str, Any]
    models: tuple[ModelEntry, ...]
    gateway: GatewayArgs | None


def digest_of(value: Any) -> str:
    """Equal where Serve finds two parts of a config equal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def read_serve_file(path: Path) -> ServeFile:
    return parse_serve_file(load_yaml(path), str(path))


def parse_serve_file(document: Any, where: str) -> ServeFile:
    apps = document.get("applications") if isinstance(document, dict) else None
    if not _mappings(apps):
        raise ConfigError(f"{where}: found no `applications` list. See docs/configuration.md for an example.")
    models: dict[str, ModelEntry] = {}
    gateway = None
    for app in apps or ():
        builder = str(app.get("import_path", "")).replace("mixfleet.", "mixfleet:")
        name = str(app.get("name", "default"))
        for key in app.keys() - _APPLICATION_KEYS:
            hint = suggest(str(key), _APPLICATION_KEYS) or " Remove it, or move it under `args`."
            raise ConfigError(f"{where}: application {name} has the unknown key `{key}`.{hint}")
        if builder == GATEWAY:
            gateway = gateway or GatewayArgs.parse(app.get("args"), "gateway")
        elif builder == MODEL:
            args = parse_model_args(app.get("args"))
            taken = {name for other in models.values() for name in (other.args.name, *other.args.adapters)}
            for clash in taken & {args.name, *args.adapters}:
                raise ConfigError(f"{where}: two applications serve `{clash}`. Rename one.")
            models[args.name] = ModelEntry(name, args, _settings(app, args.name))
        elif not builder or builder.startswith("mixfleet:"):
            raise ConfigError(f"{where}: application {name} needs `import_path: {MODEL}` or `{GATEWAY}`.")
    rooted = [app for app in apps or () if app.get("route_prefix", "/") == "/"]
    if len(rooted) > 1:
        raise ConfigError(f"{where}: Serve allows one application at `/`. Give each model `route_prefix: null`.")
    return ServeFile(document, tuple(models.values()), gateway)


def _mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _settings(app: dict[str, Any], model: str) -> Settings:
    deployments = app.get("deployments") or [{"name": INGRESS}]
    if not _mappings(deployments) or deployments[0].get("name") != INGRESS or len(deployments) > 1:
        raise ConfigError(f"{model}: `deployments` takes one entry, `{{name: {INGRESS}, user_config: ...}}`.")
    for key in deployments[0].keys() & Settings.model_fields.keys():
        raise ConfigError(f"{model}: `{key}` goes under the deployment's `user_config`. Indent it there.")
    return Settings.parse(deployments[0].get("user_config"), model)
