"""A checkpoint's files, in a folder or on the Hub. Reading metadata downloads no weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mixfleet.errors import ConfigError

MAX_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Location:
    """A folder, or a Hub repository at one commit."""

    path: str
    commit: str | None = None


class Folder:
    def __init__(self, path: Path) -> None:
        self.location = Location(str(path))
        self.sizes = {file.name: file.stat().st_size for file in path.iterdir() if file.is_file()}

    def open(self, name: str) -> IO[bytes]:
        return Path(self.location.path, name).open("rb")

    def read_json(self, name: str) -> dict[str, Any] | None:
        if name not in self.sizes:
            return None
        if self.sizes[name] > MAX_JSON_BYTES:
            raise ConfigError(f"{name} is larger than {MAX_JSON_BYTES >> 20} MiB, too large for metadata.")
        try:
            with self.open(name) as file:
                document = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{name} is not valid JSON ({error}). Download it again.") from None
        if not isinstance(document, dict):
            raise ConfigError(f"{name} does not hold a JSON object. Download it again.")
        return document


class Repository(Folder):
    """Small files go through the Hub's cache; the head of a large one is read by range."""

    def __init__(self, repo: str, revision: str | None) -> None:
        import huggingface_hub as hub

        commit = hub.resolve_revision(repo, revision=revision).resolved
        self.location = Location(repo, commit)
        try:
            entries = hub.get_cached_repo_tree(repo, revision=commit)
        except hub.errors.CachedRepoTreeNotFoundError:
            snapshot = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}/snapshots", commit)
            if hub.is_offline_mode() and snapshot.is_dir():
                self.sizes = Folder(snapshot).sizes
                return
            tree = hub.list_repo_tree(repo, revision=commit, recursive=True)
            entries = [entry for entry in tree if isinstance(entry, hub.RepoFile)]
        self.sizes = {entry.path: entry.size for entry in entries}

    def open(self, name: str) -> IO[bytes]:
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        repo, commit = self.location.path, self.location.commit
        cached = hub.try_to_load_from_cache(repo, name, revision=commit)
        if isinstance(cached, str):
            return Path(cached).open("rb")
        if name.endswith(".json"):
            with disable_progress_bars():
                return Path(hub.hf_hub_download(repo, name, revision=commit)).open("rb")
        remote: IO[bytes] = hub.HfFileSystem().open(f"{repo}/{name}", "rb", revision=commit, block_size=1 << 20)
        return remote


def locate(source: str, revision: str | None) -> tuple[Folder, str | None]:
    """The files that `source` names, and the one GGUF file among them if it names that."""
    path = Path(source).expanduser()
    if path.is_dir():
        return Folder(path.absolute()), None
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise ConfigError("this is a file. Name the folder that holds config.json, or a .gguf file.")
        return Folder(path.absolute().parent), path.name
    parts = source.split("/")
    names_gguf = len(parts) > 2 and source.lower().endswith(".gguf")
    if source.startswith(("/", ".", "~")) or (len(parts) > 2 and not names_gguf):
        raise ConfigError(f"there is no folder {path.absolute()}. Check the path, or give a Hub id (org/name).")
    return Repository("/".join(parts[:2]), revision), "/".join(parts[2:]) or None


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Say which checkpoint could not be read, and why."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    except Exception as error:
        if (reason := _reason(error)) is None:
            raise
        raise ConfigError(f"{source}: {reason}") from None


def _reason(error: Exception) -> str | None:
    from httpx2 import HTTPError
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "this model is gated. Accept its terms on the Hub, and set HF_TOKEN."
        case errors.RevisionNotFoundError():
            return "the Hub has no such revision. Check `revision`."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "no such folder, and no such model on the Hub. Check the name; a private one needs HF_TOKEN."
        case errors.HfHubHTTPError():
            return f"the Hub answered {error.response.status_code}. Check the name and HF_TOKEN."
        case (
            errors.RevisionResolutionError()
            | errors.LocalEntryNotFoundError()
            | errors.OfflineModeIsEnabled()
            | HTTPError()
        ):
            return (
                "no such folder, not in the Hub cache, and the Hub cannot be reached. "
                "Check the name, the network and HF_HUB_OFFLINE."
            )
        case OSError():
            return f"{error}."
    return None
