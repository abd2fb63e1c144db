"""The note that a running cluster leaves, so that other commands can find it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from mixfleet.hardware.pools import Node
from mixfleet.state import state_dir, write_whole


@dataclass(frozen=True)
class ClusterRecord:
    pid: int
    ticks: float
    """When the keeper started, counted from boot. It tells the keeper from a later process with its id."""
    address: str
    url: str | None
    environment: dict[str, str]
    logs: str
    nodes: list[Node]

    @property
    def keeper(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(since_boot(process) - self.ticks) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def write(self, folder: Path) -> None:
        write_whole(folder / "record.json", _RECORD.dump_json(self))


_RECORD = TypeAdapter(ClusterRecord)


def since_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def cluster_folder(name: str) -> Path:
    folder = state_dir() / "clusters" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def running_in(folder: Path) -> ClusterRecord | None:
    try:
        record = _RECORD.validate_json((folder / "record.json").read_bytes())
    except (OSError, ValueError):
        return None
    return record if record.keeper else None


def newest_running() -> ClusterRecord | None:
    records = filter(None, map(running_in, (state_dir() / "clusters").glob("*")))
    return max(records, key=lambda record: record.ticks, default=None)
