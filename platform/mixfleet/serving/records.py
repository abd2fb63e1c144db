"""Each placement's speed while it was healthy, kept across restarts."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from mixfleet.scheduling.health import Record, slowdown
from mixfleet.scheduling.placement import Placement
from mixfleet.state import write_whole

FORMAT_VERSION = 1
_SAMPLES_TO_SETTLE = 200
_NOISE = 1.25
_RECORDS = TypeAdapter(dict[str, Record])


def settings_digest(placement: Placement) -> str:
    return hashlib.sha256(placement.engine_args.model_dump_json().encode()).hexdigest()[:12]


def _key(placement: Placement) -> str:
    location = placement.checkpoint.location
    return f"{location.path}@{location.commit or ''} {placement.gpus:g}x{placement.pool.name} {placement.engine}"


class Records:
    def __init__(self, path: Path) -> None:
        self.problem: str | None = None
        self._path = path
        self._records: dict[str, Record] = {}
        self._changed = False
        self._on_disk = path.exists()
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {document['version']}")
            self._records = _RECORDS.validate_python(document["speeds"])
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError) as error:
            reason = str(error).splitlines()[0]
            self.problem = f"{path} cannot be read ({reason}), so no speeds are kept. Move it away."

    def get(self, placement: Placement) -> Record | None:
        return self._records.get(_key(placement))

    def offer(self, placement: Placement, new: Record) -> None:
        """A settled record gives way only to a faster or an equal one, so that it cannot creep."""
        old = self.get(placement)
        if not new.measured.telling:
            return
        if old is not None:
            refines = 2 * old.measured.samples <= min(new.measured.samples, 2 * _SAMPLES_TO_SETTLE)
            no_slower = slowdown(new.measured, old.measured) < _NOISE
            settled = new.measured.samples >= _SAMPLES_TO_SETTLE
            faster = slowdown(old.measured, new.measured) > _NOISE
            if not ((no_slower and (refines or (settled and old.setup != new.setup))) or (settled and faster)):
                return
        self._records[_key(placement)] = new
        self._changed = True

    def save(self) -> None:
        """Deleting the file is how an operator accepts the present speeds."""
        if self._on_disk and not self._path.exists():
            self._records, self._on_disk, self.problem = {}, False, None
        if not self._changed or self.problem:
            return
        self._changed = False
        document = {
            "version": FORMAT_VERSION,
            "speeds": {key: asdict(r) for key, r in list(self._records.items())},
        }
        try:
            write_whole(self._path, json.dumps(document, indent=1).encode())
            self._on_disk = True
        except OSError as error:
            self._changed = True
            logging.getLogger("ray.serve").warning("Cannot save measured speeds: %s", error)
