"""The process that owns this host's Ray nodes. When it ends, nothing that they started is left."""

import contextlib
import ctypes
import fcntl
import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mixfleet.cluster.joined import JoinedNodes
from mixfleet.cluster.private import PrivateCluster
from mixfleet.cluster.record import ClusterRecord, since_boot
from mixfleet.cluster.spec import ClusterSpec
from mixfleet.errors import ConfigError

_PR_SET_CHILD_SUBREAPER = 36
# Gateways hand the last requests' usage to the planner within this time.
_LAST_REPORTS_S = 0.6
_GRACE_S = 3
_KILL_S = 20


def main() -> None:
    spec: ClusterSpec = pickle.load(sys.stdin.buffer)
    if sys.platform == "linux":
        # Orphans become this process's children, where they can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    # Ray's sockets need a short path, and a folder of its own keeps a bare `ray.init()` from finding it by chance.
    scratch = Path(tempfile.mkdtemp(prefix="mixfleet-", dir="/tmp")) if spec.private else None
    if scratch:
        os.environ["RAY_TMPDIR"] = os.environ["MIXFLEET_FLEET_DIR"] = str(scratch)
    failed = True
    try:
        _keep(spec)
        failed = False
    except SystemExit:
        failed = False
    except ConfigError as error:
        print(error, flush=True)
    except Exception as error:
        print(f"Ray did not start: {error!r}", flush=True)
    finally:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        time.sleep(_LAST_REPORTS_S)
        _end_descendants()
        (spec.folder / "record.json").unlink(missing_ok=True)
        if scratch:
            shutil.rmtree(spec.folder / "logs", ignore_errors=True)
            with contextlib.suppress(OSError):
                shutil.move((scratch / "ray/session_latest/logs").resolve(), spec.folder / "logs")
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(failed)


def _keep(spec: ClusterSpec) -> None:
    nodes = PrivateCluster(spec) if spec.private else JoinedNodes(spec)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Ray installs a handler of its own.
    session = Path(os.environ.get("RAY_TMPDIR", "/tmp"), "ray/session_latest")
    # systemd removes old files from /tmp, but spares a locked folder. New workers need the files that Ray began with.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(session, os.O_RDONLY), fcntl.LOCK_SH)
    logs, me = str(session / "logs"), psutil.Process()
    ClusterRecord(me.pid, since_boot(me), nodes.address, spec.url, spec.client_environment, logs, spec.nodes).write(
        spec.folder
    )
    # Such a cluster ends when the command that started it closes this pipe, or is killed.
    while not select.select([sys.stdin] if spec.private or spec.attached else [], [], [], 0.5)[0]:
        nodes.tend()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _end_descendants() -> None:
    """All at once, or Ray would start again what had been stopped."""
    me, grace = psutil.Process(), time.monotonic() + _GRACE_S
    while (left := me.children(recursive=True)) and time.monotonic() < grace + _KILL_S:
        for process in left:
            with contextlib.suppress(psutil.Error):
                # The shell that watches an engine removes its folder, and then ends by itself.
                if process.name() != "sh" or time.monotonic() > grace:
                    process.kill()
        psutil.wait_procs(left, timeout=0.2)


if __name__ == "__main__":
    main()
