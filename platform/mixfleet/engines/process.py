"""A child process whose whole tree ends when its owner does, however the owner ends."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

# The command gets a process group, with a watcher in it that reads a pipe held by the owner. End of
# file, which even SIGKILL to the owner brings, makes the watcher remove a folder and kill the group.
_WATCHED = """
exec 3<&0 </dev/null
(trap '' TERM INT; read _ <&3; [ -z "$0" ] || rm -rf -- "$0"; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""
_LINES_KEPT = 20_000
_LONGEST_LINE = 16_384


class Process:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path | None = None,
        remove: Path | None = None,
        echo: Callable[[str], object] | None = None,
    ) -> None:
        self._child = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, str(remove or ""), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._reader = threading.Thread(target=self._read, args=(echo,), daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def lines(self) -> list[str]:
        return list(self._lines.copy())

    def exit_code(self) -> int | None:
        return self._child.poll()

    def wait(self, timeout_s: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout_s)
        return self.exit_code()

    def tree(self) -> set[int]:
        try:
            return {self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))}
        except psutil.NoSuchProcess:
            return set()

    def stop(self, grace_s: float = 0) -> None:
        if self.exit_code() is None and grace_s:
            self._child.send_signal(signal.SIGTERM)
            self.wait(grace_s)
        assert self._child.stdin
        self._child.stdin.close()
        if self.wait(2) is None:
            os.killpg(self.pid, signal.SIGKILL)  # A stopped group's watcher cannot act.
            self._child.wait()
        self._reader.join(2)

    def _read(self, echo: Callable[[str], object] | None) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            while raw := output.readline(_LONGEST_LINE):
                self._lines.append(line := raw.decode(errors="replace").rstrip())
                if echo:
                    echo(line)


def output_of(command: Sequence[str], env: Mapping[str, str], timeout_s: float) -> str | None:
    """What a command prints, or None if it fails or hangs."""
    process = Process(command, env)
    code = process.wait(timeout_s)
    process.stop()
    return "\n".join(process.lines) if code == 0 else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
