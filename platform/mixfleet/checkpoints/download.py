"""Bring a checkpoint's or an adapter's files onto this host."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixfleet.checkpoints.adapter import Adapter
from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.checkpoints.files import Location, explained
from mixfleet.errors import ConfigError

Files = Checkpoint | Adapter

_METADATA = ("*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.py", "*_Dense/*.safetensors")
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "runs/*"]
# Ray, logs and compile caches often share the disk.
_SPARE_BYTES = 1 << 30


@dataclass(frozen=True)
class Progress:
    done: int = 0
    """Bytes."""
    ended: bool = False
    failure: str | None = None


def size_of(files: Files) -> int:
    """Of the weights, in bytes. An adapter's are not counted."""
    return files.weight_bytes if isinstance(files, Checkpoint) and files.weight_files else 0


def needs_download(files: Files) -> bool:
    return files.location.commit is not None and _bytes_here(files) < size_of(files)


def download(files: Files, note: Callable[[int], None] | None = None) -> Path:
    """The folder, or the GGUF file, to give an engine. Only one set of weights is fetched.

    `note` is told the bytes that are here, in place of a progress bar.
    """
    with explained(files.source):
        here = _bytes_here(files)
        if files.location.commit is None:
            _check_folder(files, here)
        elif here < size_of(files):
            _check_disk(size_of(files) - here)
        bar = note and _bar(lambda fetched: note(here + fetched))
        if isinstance(files, Adapter):
            return _folder(files.location, bar, ("adapter_config.json", "adapter_model.*"))
        if files.format.method == "gguf":
            return _folder(files.location, bar, files.weight_files) / files.weight_files[0]
        return _folder(files.location, bar, files.weight_files, _METADATA)


def _bytes_here(files: Files) -> int:
    from huggingface_hub import try_to_load_from_cache

    location, names = files.location, files.weight_files if isinstance(files, Checkpoint) else ()
    paths = (
        try_to_load_from_cache(location.path, name, revision=location.commit)
        if location.commit
        else os.path.join(location.path, name)
        for name in names
    )
    return sum(os.path.getsize(path) for path in paths if isinstance(path, str) and os.path.isfile(path))


def _check_folder(files: Files, here: int) -> None:
    if not Path(files.location.path).is_dir():
        raise ConfigError("this host has no such folder. Put it at the same path on each host of the pool.")
    if here != size_of(files):
        raise ConfigError(
            f"this host's copy has {here:,} bytes of weights, not {size_of(files):,}. "
            "Copy it again, or give changed weights a new folder."
        )


def _check_disk(needed: int) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    os.makedirs(HF_HUB_CACHE, exist_ok=True)
    if (free := shutil.disk_usage(HF_HUB_CACHE).free) < needed + _SPARE_BYTES:
        raise ConfigError(
            f"the disk of {HF_HUB_CACHE} is too full: it has {free / 1e9:.1f} GB free, and needs "
            f"{(needed + _SPARE_BYTES) / 1e9:.1f}. Free some, or set HF_HOME."
        )


def _bar(note: Callable[[int], None]) -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """The Hub's client makes one for files, and two for bytes: those received, and those written."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self._counts_bytes, self._bytes = options.get("name") == "huggingface_hub.snapshot_download", 0
            self._counts_bytes &= options.get("unit") == "B"
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                self._bytes += int(n or 0)
                note(self._bytes)

    return Bar


def _folder(location: Location, bar: Any, needed: tuple[str, ...], wanted: tuple[str, ...] = ()) -> Path:
    if location.commit is None:
        return Path(location.path)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        patterns = {"allow_patterns": [*needed, *wanted], "ignore_patterns": _OTHER_RUNTIMES}
        options: dict[str, Any] = {"revision": location.commit, "tqdm_class": bar, **patterns}
        return Path(snapshot_download(location.path, **options))
    except IncompleteSnapshotError:
        if not wanted:
            raise
        # Offline, on a cache that another program filled with only the files that it needed.
        return _folder(location, bar, needed)
