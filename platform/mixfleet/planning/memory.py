"""A value that the planner keeps across restarts. Trouble with its file is reported, and stops nothing."""

import copy
from pathlib import Path
from typing import Generic, TypeVar

from mixfleet.errors import ConfigError
from mixfleet.state import Stored

T = TypeVar("T")


class Memory(Generic[T]):
    def __init__(self, path: Path, key: str, kind: type[T]) -> None:
        self.value: T = kind()
        self.problem: str | None = None
        self._file, self._kind = Stored(path, key, kind), kind
        self._on_disk, self._unreadable = path.exists(), False
        try:
            self.value = self._file.read() or self.value
        except ConfigError as error:
            self.problem, self._unreadable = str(error), True
        self._saved = copy.deepcopy(self.value)

    def save(self) -> None:
        """A file that cannot be read is not written over. To delete the file is to forget what it held."""
        if self._on_disk and not self._file.path.exists():
            self.value, self._saved = self._kind(), self._kind()
            self._on_disk, self._unreadable, self.problem = False, False, None
        if self._unreadable or self.value == self._saved:
            return
        try:
            self._file.write(self.value)
        except ConfigError as error:
            self.problem = str(error)
        else:
            self._saved, self._on_disk, self.problem = copy.deepcopy(self.value), True, None
