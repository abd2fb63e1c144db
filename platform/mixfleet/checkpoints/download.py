"""Bring a checkpoint's files onto this host."""

from pathlib import Path

from mixfleet.checkpoints.adapter import Adapter
from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.checkpoints.files import Location, explained
from mixfleet.errors import ConfigError

_METADATA = ("*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.py", "*_Dense/*.safetensors")
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "runs/*"]


def download(checkpoint: Checkpoint) -> Path:
    """The folder, or the GGUF file, to give an engine. Only one set of weights is fetched."""
    with explained(checkpoint.source):
        if checkpoint.format.method == "gguf":
            return _folder(checkpoint.location, checkpoint.weight_files) / checkpoint.weight_files[0]
        return _folder(checkpoint.location, checkpoint.weight_files, _METADATA)


def download_adapter(adapter: Adapter) -> Path:
    with explained(adapter.source):
        return _folder(adapter.location, ("adapter_config.json", "adapter_model.*"))


def _folder(location: Location, needed: tuple[str, ...], wanted: tuple[str, ...] = ()) -> Path:
    if location.commit is None:
        if not Path(location.path).is_dir():
            raise ConfigError("this host has no such folder. Put it at the same path on every host.")
        return Path(location.path)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        patterns = [*needed, *wanted]
        return Path(
            snapshot_download(
                location.path, revision=location.commit, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
            )
        )
    except IncompleteSnapshotError:
        if not wanted:
            raise
        # Offline, on a cache that another program filled with only the files that it needed.
        return _folder(location, needed)
