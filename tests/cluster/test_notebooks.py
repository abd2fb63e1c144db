"""The notebooks, run from top to bottom on the one rehearsal that they name."""

import base64
import contextlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from nbclient import NotebookClient

from support.cluster import Cluster
from support.commands import environment, run
from support.models import ADA, BLACKWELL, ROOT

NOTEBOOKS = ROOT / "notebooks"
PLAN, HANDLES = "1-plan-a-fleet", "2-handles-and-traces"
TRAFFIC, FORMATS = "3-follow-the-traffic", "4-compare-two-formats"


class Executed:
    """What a notebook showed, by cell id. It and its plots are left in `folder`, to be looked at."""

    def __init__(self, name, folder, home):
        notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
        # A plot's words cannot be read from its pixels, but an SVG copy keeps them as text.
        setup = "%config InlineBackend.figure_formats = ['png', 'svg']"
        notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
        client = NotebookClient(notebook, timeout=240, resources={"metadata": {"path": NOTEBOOKS}})
        client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", str(folder / "kernel")  # Kernels then cannot race for a port.
        env = {"MIXFLEET_HOME": str(home), "IPYTHONDIR": str(folder / "ipython"), "TMPDIR": str(folder)}
        try:
            client.execute(env=environment(env))
        finally:
            nbformat.write(notebook, folder / f"{name}.ipynb")
        self.text, self.plots = {}, {}
        for cell in notebook.cells:
            outputs = cell.get("outputs", [])
            self.text[cell.id] = "".join(output.text for output in outputs if output.get("name") == "stdout")
            for data in (output.data for output in outputs if "image/png" in output.get("data", {})):
                (folder / f"{cell.id}.png").write_bytes(base64.b64decode(data["image/png"]))
                self.plots[cell.id] = re.findall(r"<!-- (.*?) -->", data["image/svg+xml"])


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    """Each notebook's run, as a future. They mostly wait, so those that cannot disturb each other run together."""
    cluster, runs = Cluster(tmp_path_factory.mktemp("rehearsal")), {}
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(NOTEBOOKS):
            stack.enter_context(cluster.up("rehearsal.yaml", "--fleet", "fleet.yaml"))
        for together in ((HANDLES, FORMATS), (TRAFFIC, PLAN)):
            with ThreadPoolExecutor() as threads:
                for name in together:
                    folder = tmp_path_factory.mktemp("notebook")
                    # Planning must need no fleet, so it is given none to find.
                    home = folder / "state" if name == PLAN else cluster.env["MIXFLEET_HOME"]
                    runs[name] = threads.submit(Executed, name, folder, home)
    return runs


def test_every_notebook_is_run_here_and_is_committed_without_outputs():
    paths = list(NOTEBOOKS.glob("*.ipynb"))
    assert {path.stem for path in paths} == {PLAN, HANDLES, TRAFFIC, FORMATS}
    assert not any(cell.get("outputs") for path in paths for cell in nbformat.read(path, as_version=4).cells)


def test_planning_shows_what_a_blackwell_host_adds(executed):
    shown = executed[PLAN].result()
    assert re.search(r"70b-nvfp4-on-ada: .* needs FP4 cores", shown.text["fit"])
    assert "on-blackwell" not in shown.text["fit"]
    assert shown.plots["fit"].count("not placed") == len(shown.text["fit"].splitlines()) == 8
    assert "room for" in shown.text["today"]
    assert shown.text["grown"].startswith("No problems.")
    assert f"large: 4 x 1 card(s), nvfp4 on {BLACKWELL}" in shown.text["grown"]
    assert {"chat: 4 x fp8", "large: 4 x nvfp4"} <= set(shown.plots["cards"])


def test_with_no_fleet_the_command_that_starts_one_is_named(tmp_path):
    env = {"MIXFLEET_HOME": str(tmp_path)}
    result = run(sys.executable, "-c", "import commands; commands.connect()", env=env, cwd=NOTEBOOKS)
    assert result.returncode == 1
    assert result.stderr.endswith("mixfleet up rehearsal.yaml --fleet fleet.yaml\n")


def test_handles_answer_and_their_traces_are_drawn(executed):
    shown = executed[HANDLES].result()
    assert len(re.findall(r"\(simulated\): +\d{3}(?: \d{3}){7}", shown.text["calls"])) == 2
    first, second = re.findall(r"\b[0-9a-f]{32}\b", shown.text["trace"])
    assert first == second
    assert {"Two calls in one trace (simulated)", "queue", "prefill", "decode"} <= set(shown.plots["waterfall"])
    assert "Ten calls at once (simulated)" in shown.plots["burst"]
    assert shown.plots["burst"].count(f"code on {ADA}") == 10


def test_two_formats_are_compared_on_their_own_pools(executed):
    shown = executed[FORMATS].result()
    served = re.findall(r"^(\w+) on ([\w-]+), .*: [1-9]\d* tokens/s \(simulated\)$", shown.text["bench"], re.MULTILINE)
    assert served == [("fp8", ADA)] * 2 + [("nvfp4", BLACKWELL)] * 2
    assert "more than one thing differs" in shown.text["compare"]
    assert "simulated engines say nothing about real cards" in shown.text["compare"]
    assert {f"fp8 on {ADA}", f"nvfp4 on {BLACKWELL}", "token p50, ms"} <= set(shown.plots["plot"])
    assert "Two formats of chat, with 95% intervals (simulated)" in shown.plots["plot"]


def test_the_free_card_goes_to_one_model_and_then_to_the_other(executed):
    shown = executed[TRAFFIC].result()
    first, second, total = shown.text["shift"].splitlines()
    assert first.endswith("{'chat': 2, 'code': 1}")
    assert second.endswith("{'chat': 1, 'code': 2}")
    assert re.fullmatch(r"[1-9]\d+ simulated answers, 0 failed", total)
    assert {"chat 1 -> 2", "chat 2 -> 1", "code 1 -> 2"} <= set(re.findall(r"\w+ \d -> \d", shown.text["decisions"]))
    assert "A card follows the traffic (simulated)" in shown.plots["plot"]
