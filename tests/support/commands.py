"""Run commands as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent


def environment(env=None):
    inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES" and not k.startswith("MIXFLEET_")}
    return inherited | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})


def run(*command, env=None, timeout=180, **options):
    words = list(map(str, command))
    return subprocess.run(words, env=environment(env), capture_output=True, text=True, timeout=timeout, **options)


def mixfleet(*args, **options):
    return run("mixfleet", *args, **options)


def until(condition, timeout=90, every=0.2):
    """Wait for a condition, and return what it returned."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(every)
    return result


def assert_refused(result, *words):
    """Exit code 2, and one short message that has these words."""
    assert result.returncode == 2, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert len(result.stderr) < 900
    for word in words:
        assert word in result.stderr
