"""What each model's `args` were resolved to, so that a later build of the same `args` gives the same weights."""

from pathlib import Path

from mixfleet.planning.memory import Memory
from mixfleet.scheduling.recipe import Recipe

_VERSIONS_KEPT = 5


class Commits:
    def __init__(self, path: Path) -> None:
        self.memory = Memory(path, "commits", dict[str, dict[str, dict[str, str]]])
        self._deployed: set[str] = set()

    def of(self, model: str, digest: str) -> dict[str, str]:
        return self.memory.value.get(model, {}).get(digest, {})

    def note(self, recipe: Recipe) -> None:
        earlier = self.memory.value.get(recipe.args.name, {})
        kept = [item for item in earlier.items() if item[0] != recipe.digest][1 - _VERSIONS_KEPT :]
        self.memory.value[recipe.args.name] = dict([*kept, (recipe.digest, recipe.commits)])

    def see(self, deployed: set[str]) -> None:
        """A model that is seen to be deleted starts afresh."""
        for model in self._deployed - deployed:
            self.memory.value.pop(model, None)
        self._deployed = deployed
