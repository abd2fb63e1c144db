"""The docs' examples are valid, and what they say of the layout holds."""

import ast
import re

import pytest
import yaml

from mixfleet.config.serve_file import parse_serve_file, read_serve_file
from mixfleet.hardware.fleet_file import parse_fleet
from support.models import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for block in map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)):
        assert parse_fleet(block, page.name) if "hosts" in block else parse_serve_file(block, page.name).models
    assert not [link for link in re.findall(r"\]\((?!http)([^)]+)\)", text) if not (page.parent / link).exists()]


def test_the_shipped_configs_parse():
    configs = list((ROOT / "deployments").glob("*.yaml"))
    assert configs
    assert all(read_serve_file(config).models for config in configs)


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
