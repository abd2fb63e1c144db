"""Which node has which weights. They go to every host of a pool, so that a replica can move at once."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mixfleet.checkpoints.download import Files, Progress, size_of
from mixfleet.hardware.pools import Node
from mixfleet.status import DownloadStatus

_WANTED_S = 5
_FIRST_RETRY_S = 10
_LONGEST_REST_S = 600


@dataclass
class Download:
    files: Files
    node: Node
    began: float
    wanted: float = 0
    progress: Progress = field(default_factory=Progress)
    failure: str | None = None
    """It stands while the next try has yet to get further."""
    failures: int = 0
    retry_at: float = 0

    @property
    def done(self) -> bool:
        return self.progress.ended and not self.failure

    @property
    def status(self) -> DownloadStatus:
        size = size_of(self.files)
        done = size if self.done else min(size, self.progress.done)
        return DownloadStatus(self.files.source, self.node.host, done, size, self.done, self.failure)


class Downloads:
    def __init__(self) -> None:
        self._all: dict[tuple[Files, str], Download] = {}

    def want(self, files: Iterable[Files], nodes: Sequence[Node], now: float) -> list[Download]:
        """What has failed is tried again for as long as it is wanted."""
        found = [self._all.setdefault((f, n.key), Download(f, n, now)) for f in files for n in nodes]
        for download in found:
            download.wanted = now
        return found

    def known(self, files: Iterable[Files], nodes: Sequence[Node]) -> list[Download]:
        return [download for f in files for n in nodes if (download := self._all.get((f, n.key)))]

    def errands(self, nodes: Collection[str], now: float) -> dict[str, list[Files]]:
        """By node, what to start or to ask after. What has ended, and is no longer wanted, is forgotten."""
        self._all = {
            key: d
            for key, d in self._all.items()
            if key[1] in nodes and (not d.progress.ended or now - d.wanted < _WANTED_S)
        }
        errands = defaultdict(list)
        for download in self._all.values():
            if not download.progress.ended or (download.failure and now >= download.retry_at):
                errands[download.node.key].append(download.files)
        return errands

    def hear(self, node: str, files: Files, progress: Progress, now: float) -> None:
        download = self._all[files, node]
        if progress.failure:
            download.retry_at = now + min(_FIRST_RETRY_S * 2**download.failures, _LONGEST_REST_S)
            # Only a try that fetched something is costly enough to back off from.
            download.failures += progress.done > 0
        if progress.ended or progress.done:
            download.failure = progress.failure
        download.progress = progress

    def unfinished(self) -> list[DownloadStatus]:
        return [download.status for download in self._all.values() if not download.done]
