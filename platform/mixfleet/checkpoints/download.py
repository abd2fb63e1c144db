"""Bring a checkpoint's files onto this host."""

from pathlib import Path

from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.checkpoints.files import explained
from mixfleet.errors import ConfigError

_METADATA = (
    "*.json",
    "*.txt",
    "*.jinja",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.py",
    "*_Dense/*.safetensors",
)
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "original/*", "runs/*")


def download(checkpoint: Checkpoint) -> Path:
    """The folder, or the GGUF file, to give an engine. Only one set of weights is fetched."""
    location = checkpoint.location
    with explained(checkpoint.source):
        if location.commit is None:
            folder = Path(location.path)
            if not folder.is_dir():
                raise ConfigError("this host has no such folder. Put it at the same path on every host.")
        else:
            folder = _snapshot(checkpoint)
    return folder / checkpoint.weight_files[0] if checkpoint.format.method == "gguf" else folder


def _snapshot(checkpoint: Checkpoint) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    def fetch(*patterns: str) -> Path:
        repo, commit = checkpoint.location.path, checkpoint.location.commit
        return Path(
            snapshot_download(
                repo, revision=commit, allow_patterns=list(patterns), ignore_patterns=list(_OTHER_RUNTIMES)
            )
        )

    if checkpoint.format.method == "gguf":
        return fetch(*checkpoint.weight_files)
    try:
        return fetch(*checkpoint.weight_files, *_METADATA)
    except IncompleteSnapshotError:
        # Offline, on a cache that another program filled with only the files that it needed.
        return fetch(*checkpoint.weight_files)
