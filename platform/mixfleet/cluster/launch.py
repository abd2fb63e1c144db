"""Start and stop the keeper of this host's Ray nodes."""

import contextlib
import pickle
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from mixfleet.cluster.record import ClusterRecord, running_in
from mixfleet.cluster.spec import ClusterSpec
from mixfleet.errors import ConfigError
from mixfleet.state import write_whole


def new_token(path: Path) -> None:
    write_whole(path, secrets.token_hex(32).encode())


@contextlib.contextmanager
def started(spec: ClusterSpec) -> Iterator[tuple[ClusterRecord, subprocess.Popen[bytes]]]:
    """A private or attached cluster ends with the block. Any other goes on, unless the block fails."""
    log = spec.folder / "keeper.log"
    with log.open("wb") as output:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "mixfleet.cluster.keeper"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=spec.environment(),
            start_new_session=True,
        )
    assert keeper.stdin
    stays = False
    try:
        pickle.dump(spec, keeper.stdin)
        keeper.stdin.flush()
        while (record := running_in(spec.folder)) is None:
            if keeper.poll() is not None:
                last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
                raise ConfigError(f"{last} The whole log is {log}.")
            time.sleep(0.05)
        yield record, keeper
        stays = not (spec.private or spec.attached)
    finally:
        if not stays:
            keeper.terminate()
            keeper.wait()
