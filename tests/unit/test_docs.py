"""The docs' examples are valid, and what they say of the layout holds."""

import ast
import re
import shutil

import pytest
import typer
import yaml

from mixfleet.cli.main import application
from mixfleet.config.serve_file import parse_serve_file
from mixfleet.hardware.fleet_file import parse_fleet
from support.commands import BIN, run
from support.manual import PAGES, blocks, commands
from support.models import ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for block in map(yaml.safe_load, blocks(page, "yaml")):
        assert parse_fleet(block, page.name) if "hosts" in block else parse_serve_file(block, page.name).models
    assert not [link for link in re.findall(r"\]\((?!http)([^)]+)\)", text) if not (page.parent / link).exists()]


def test_every_command_is_shown_and_takes_the_arguments_that_it_is_shown_with():
    root, shown = typer.main.get_command(application()), set()
    for words in (words for page in PAGES for words in commands(page)):
        command = root
        shown.add(words[0])
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("mixfleet", list(words))
        assert all((ROOT / word).exists() for word in words if word.startswith("deployments/"))
    assert shown == root.commands.keys()


def test_the_units_are_valid_for_systemd(tmp_path):
    program = shutil.which("systemd-analyze") or pytest.skip("systemd is not installed")
    for unit in (ROOT / "deployments/systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/mixfleet/bin", str(BIN)))
        result = run(program, "verify", tmp_path / unit.name)
        assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_imports_point_one_way_and_only_two_packages_import_ray():
    order = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    for position, package in enumerate(order):
        for file in (ROOT / "platform/mixfleet" / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            below = {f"mixfleet.{name}" for name in order[position + 1 :]}
            assert not below & {".".join(module.split(".")[:2]) for module in modules}, file
            assert package in ("cluster", "serving") or "ray" not in {module.split(".")[0] for module in modules}, file
