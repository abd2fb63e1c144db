"""Run `mixfleet` commands from a notebook."""

import json
import os
import subprocess
import sys

START = "mixfleet up rehearsal.yaml --fleet fleet.yaml"


def mixfleet(*args):
    """What the command prints. A finding, which exits 1, is a result like any other."""
    done = subprocess.run([sys.executable, "-m", "mixfleet", *map(str, args)], capture_output=True, text=True)
    if done.returncode not in (0, 1) or not done.stdout:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


def report(*args):
    return json.loads(mixfleet(*args, "--json"))


def connect():
    """Do for this kernel what `eval "$(mixfleet env)"` does for a shell, and return the gateway's address."""
    try:
        os.environ.update(report("env"))
    except RuntimeError as error:
        raise RuntimeError(f"{error}\nTo rehearse, run this in a terminal, in {os.getcwd()}:\n  {START}") from None
    os.environ.pop("RAY_AUTH_TOKEN", None)
    return os.environ.get("MIXFLEET_URL", "http://127.0.0.1:8000")


def is_simulated(status):
    return any(placement["engine"] == "simulated" for model in status["models"] for placement in model["placements"])
