"""The wheel, built from the source archive and used away from the checkout."""

import sys
import tarfile
import zipfile
from importlib.metadata import Distribution

import pytest

from mixfleet.state import release
from support.commands import run
from support.models import ROOT

PACKAGE = ROOT / "platform/mixfleet"


def build(kind, source, folder):
    result = run(sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", folder, cwd=source)
    assert result.returncode == 0, result.stderr
    (built,) = folder.iterdir()
    return built


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    with tarfile.open(build("sdist", ROOT, folder / "sdist")) as archive:
        archive.extractall(folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, folder / "wheel")) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(unpacked):
    assert files_in(unpacked / "mixfleet") == files_in(PACKAGE)
    assert [path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"] == ["mixfleet"]


def test_the_wheels_command_runs_outside_the_checkout(unpacked, checkpoint, tmp_path):
    (metadata,) = unpacked.glob("*.dist-info")
    command = Distribution.at(metadata).entry_points["mixfleet"]
    script = f"import {command.module} as cli; print(cli.__file__); cli.{command.attr}()"
    env = {"PYTHONPATH": str(unpacked)}
    result = run(sys.executable, "-c", script, "inspect", checkpoint("nvfp4"), "--json", env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(unpacked))
    assert '"weights": "nvfp4"' in result.stdout
    assert f"release {release()}" in run(sys.executable, "-c", script, "--version", env=env, cwd=tmp_path).stdout
