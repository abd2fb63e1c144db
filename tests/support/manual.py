"""The commands and programs that the docs show."""

import re
import shlex

from support.models import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The words after `mixfleet`, for each of its commands."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    found = (re.search(r"(?:^|[ (/])mixfleet ([a-z][^|>)#&]*)", line) for line in lines if not line.startswith("sudo"))
    return [shlex.split(match[1]) for match in found if match]
