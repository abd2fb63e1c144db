"""The engine builds that this host has been given, and the one before each."""

from dataclasses import dataclass

from mixfleet.state import Stored, state_dir


@dataclass(frozen=True)
class Choice:
    """None stands for the build that is installed beside mixfleet, or on PATH."""

    path: str | None = None
    before: str | None = None


def choices() -> dict[str, Choice]:
    """By program, the latest change last."""
    return _file().read() or {}


def choose(program: str, choice: Choice) -> None:
    others = {name: other for name, other in choices().items() if name != program}
    _file().write(others | {program: choice})


def _file() -> Stored[dict[str, Choice]]:
    return Stored(state_dir() / "engines.json", "engines", dict[str, Choice])
