"""A real cluster, started and driven through the commands that users have."""

import contextlib
import fcntl
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import openai
import psutil
import requests
import yaml

from mixfleet.cluster.serve_api import ServeApi
from mixfleet.engines.process import free_port
from support.commands import environment, mixfleet, run, until
from support.models import FAKES


class Cluster:
    def __init__(self, folder, env=None):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.request_options, self.serve_api = {}, None
        self.gateway_args = {"port": self.port}
        (folder / "starts").mkdir(exist_ok=True)
        self.env = {"MIXFLEET_HOME": str(folder / "state"), "MIXFLEET_URL": self.url}
        self.env |= {"FAKE_STARTS": str(folder / "starts"), **(env or {})}
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120)

    @contextlib.contextmanager
    def up(self, *args, timeout=120):
        log = self.folder / "up.log"
        # A start fills the cores, so files that run side by side take turns at it.
        fcntl.flock(turn := open(__file__), fcntl.LOCK_EX)  # noqa: SIM115
        with log.open("w") as output:
            command = ["mixfleet", "up", *map(str, args), "--port", str(self.port)]
            self.process = subprocess.Popen(command, env=environment(self.env), stdout=output, stderr=output)
        try:
            until(lambda: "Ready at" in log.read_text() or self.process.poll() is not None, timeout)
            turn.close()
            assert self.process.poll() is None
            yield self
        finally:
            turn.close()
            self.process.terminate()
            self.process.wait(60)
            print(log.read_text())

    @property
    def logs(self):
        """Ray's, where `up` said that they are."""
        return Path((self.folder / "up.log").read_text().partition("Logs are in ")[2].split()[0])

    def processes(self, words):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if words in " ".join(process.cmdline()) and process.name() != "sh" and alive(process.pid):
                    found.append(process)
        return found

    def write_config(self, *apps):
        gateway = {"name": "gateway", "import_path": "mixfleet:gateway", "args": self.gateway_args}
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump({"proxy_location": "Disabled", "applications": [gateway, *apps]}))
        return path

    def shell(self, script, **options):
        result = run("bash", "-c", f'eval "$(mixfleet env)" && {script}', env=self.env, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def deploy(self, *apps, wait=True):
        """The stock command takes seconds to start, so later deploys make its one request themselves."""
        config = self.write_config(*apps)
        if self.serve_api:
            self.serve_api.deploy(yaml.safe_load(config.read_text()))
        else:
            self.shell(f"serve deploy {config}")
            self.serve_api = self.find_serve_api()
        if wait:
            names = {app["args"]["name"] for app in apps}
            self.until_status(lambda s: not s["deploying"] and {m["name"] for m in s["models"] if m["ready"]} == names)

    def find_serve_api(self):
        return ServeApi(json.loads(self.mixfleet("env", "--json").stdout))

    def python(self, code):
        """Run a script as a Ray client, and return the `result` that it sets."""
        script = self.folder / "client.py"
        head = "import json, ray, mixfleet\nfrom ray import serve\nray.init(log_to_driver=False)\n"
        script.write_text(f"{head}{textwrap.dedent(code)}\nprint('RESULT', json.dumps(result))\n")
        return json.loads(self.shell(f"{sys.executable} {script}").partition("RESULT")[2].splitlines()[0])

    def mixfleet(self, *args, **options):
        return mixfleet(*args, env=self.env, **options)

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=30, **self.request_options | options)

    def post(self, path, body, timeout=120, **options):
        return requests.post(self.url + path, json=body, timeout=timeout, **self.request_options | options)

    def chat(self, model="chat", content="Hello", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields
        return self.post("/v1/chat/completions", body, stream=bool(fields.get("stream")))

    def status(self):
        with contextlib.suppress(requests.ConnectionError):
            if (response := self.get("/status")).ok:
                return response.json()
        return None

    def until_status(self, condition, timeout=120):
        try:
            return until(lambda: (status := self.status()) and condition(status) and status, timeout)
        except AssertionError:
            print(self.mixfleet("status").stdout)
            raise

    def until_problem(self, *words):
        def found(status):
            return [problem for problem in status["problems"] if all(word in problem for word in words)]

        return found(self.until_status(found))[0]

    def replicas(self, model, status=None, state="ready"):
        """Their pools, by id."""
        models = (status or self.status())["models"]
        placements = [p for m in models if m["name"] == model for p in m["placements"]]
        return {r["id"]: p["pool"] for p in placements for r in p["replicas"] if r["state"] == state}

    def fake_engine(self, name="behaviour", **behaviour):
        """The `engine` section for the fake vLLM."""
        (self.folder / f"{name}.json").write_text(json.dumps(behaviour))
        env = {"FAKE_BEHAVIOUR": str(self.folder / f"{name}.json")}
        return {"command": [sys.executable, str(FAKES / "vllm.py")], "env": env}

    def starts(self, model):
        notes = [json.loads(path.read_text()) for path in sorted(Path(self.folder, "starts").glob("*.json"))]
        return [note for note in notes if note["argv"][note["argv"].index("--served-model-name") + 1] == model]


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def events_of(response):
    lines = [line[6:] for line in response.iter_lines() if line.startswith(b"data: ")]
    return [line.decode() if line == b"[DONE]" else json.loads(line) for line in lines]
