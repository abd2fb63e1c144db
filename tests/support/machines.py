"""Hosts on one bridge. Each has its own network, name, processes and mounts, and can lose its power."""

import contextlib
import json
import os
import re
import shlex
import signal
import string
import subprocess
import sys
import tempfile

import psutil
import pytest

from support.commands import environment, run, until
from support.models import FAKES, ROOT, fake_nvml, nvml_card

# A range that is set aside for test networks.
OUR_ADDRESS = "198.18.0.1"


def ip(words):
    run("ip", *words.split(), check=True)


class Network:
    def __init__(self, folder):
        if os.geteuid() or run("unshare", "--net", "true").returncode:
            pytest.skip("network namespaces need root")
        self.folder, self.bridge, self.machines = folder, f"mf{os.getpid()}", []
        # Each host mounts its own folders here. Ray's sockets need a short path.
        self._mounts = tempfile.TemporaryDirectory(dir="/tmp")
        self.run_folder, self.models, self.small_disk = (f"{self._mounts.name}/{n}" for n in ("r", "models", "small"))
        for path in (self.run_folder, self.models, self.small_disk):
            os.mkdir(path)
        ip(f"link add {self.bridge} type bridge")
        ip(f"address add {OUR_ADDRESS}/24 dev {self.bridge}")
        ip(f"link set {self.bridge} up")

    def close(self):
        for machine in self.machines:
            machine.cut_power()
        ip(f"link delete {self.bridge}")
        self._mounts.cleanup()


class Machine:
    def __init__(self, network, name, card, count, env):
        network.machines.append(self)
        self.network, self.name, self.number = network, name, len(network.machines) + 1
        self.ip, self.folder = f"198.18.0.{self.number}", network.folder / name
        (self.folder / "models").mkdir(parents=True)
        self.env = env | fake_nvml(self.folder, *(nvml_card(card, f"GPU-{name}-{n}") for n in range(count)))
        self.env |= {"MIXFLEET_HOME": str(self.folder / "state"), "XDG_CACHE_HOME": str(self.folder / "cache")}
        self.env |= {"RAY_TMPDIR": network.run_folder, "FAKE_HOST": name}
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.ip} {name}\n")
        self._power = self._service = None
        self.boot()

    def boot(self):
        network, link = self.network, f"{self.network.bridge}-{self.number}"
        script = f"""
            hostname {self.name}
            mount -t tmpfs tmpfs {network.run_folder}
            mount -t tmpfs -o size=64m tmpfs {network.small_disk}
            mount --bind {self.folder}/models {network.models}
            mount --bind {self.folder}/hosts /etc/hosts
            mount --bind /dev/null /etc/resolv.conf
            echo up
            while :; do sleep 3600 & wait; done
        """
        spaces = ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._power = subprocess.Popen(
            ["unshare", *spaces, "bash", "-ec", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert self._power.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(self._power.pid).children()
        ip(f"link add {link} type veth peer name eth0 address 02:00:00:00:00:0{self.number} netns {self._init.pid}")
        ip(f"link set {link} master {network.bridge} up")
        wiring = f"ip link set lo up; ip link set eth0 up; ip address add {self.ip}/24 dev eth0"
        self.shell(f"{wiring}; ip route add default via {OUR_ADDRESS}")

    def cut_power(self):
        """The cable goes first, so that no peer is told of a closed connection."""
        if self._power:
            ip(f"link delete {self.network.bridge}-{self.number}")
            self._init.kill()
            self._power.communicate()
            if self._service:
                self._service.wait()
            self._power = self._service = None

    def _inside(self, *command):
        return ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--pid", "--mount", *map(str, command)]

    def mixfleet(self, *args, **options):
        return run(*self._inside("mixfleet", *args), env=self.env, **{"stdin": subprocess.DEVNULL} | options)

    def shell(self, script):
        result = run(*self._inside("bash", "-ec", script), env=self.env)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start_unit(self, name, **variables):
        """Run a shipped unit's command, as systemd would at boot."""
        unit = (ROOT / f"deployments/systemd/mixfleet-{name}.service").read_text()
        _, *words = shlex.split(string.Template(re.search("^ExecStart=(.*)", unit, re.M)[1]).substitute(variables))
        with (self.folder / "journal").open("w") as log:
            command = self._inside("mixfleet", *words)
            self._service = subprocess.Popen(command, env=environment(self.env), stdout=log, stderr=log)

    def stop_unit(self):
        (main,) = psutil.Process(self._service.pid).children()
        main.send_signal(signal.SIGTERM)
        return self._service.wait(180)

    @property
    def journal(self):
        return (self.folder / "journal").read_text()

    def until_journal(self, words):
        until(lambda: words in self.journal or self._service.poll() is not None, 180)
        assert words in self.journal

    def build(self, name, **behaviour):
        """An installed vLLM, which is the fake one."""
        (folder := self.folder / name).mkdir()
        (folder / "behaviour.json").write_text(json.dumps(behaviour))
        (program := folder / "vllm").write_text(
            f'#!/bin/sh\nFAKE_BEHAVIOUR={folder}/behaviour.json exec {sys.executable} {FAKES}/vllm.py "$@"\n'
        )
        program.chmod(0o755)
        return program

    def processes(self):
        space, found = os.readlink(f"/proc/{self._init.pid}/ns/pid"), []
        for process in psutil.process_iter(["cmdline"]):
            with contextlib.suppress(OSError):
                if process.info["cmdline"] and os.readlink(f"/proc/{process.pid}/ns/pid") == space:
                    found.append(" ".join([str(process.pid), *process.info["cmdline"]]))
        return found
