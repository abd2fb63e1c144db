"""What a model was built from, and how it takes in a pool that joined later."""

from dataclasses import dataclass, replace
from itertools import count

from mixfleet.checkpoints.adapter import Adapter
from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.config.model import ModelArgs
from mixfleet.errors import ConfigError
from mixfleet.scheduling.fit import fit_model
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.placement import Model


@dataclass(frozen=True, eq=False)
class Recipe:
    digest: str
    """Of the `args` as they were written."""
    args: ModelArgs
    checkpoints: tuple[Checkpoint, ...]
    adapters: tuple[Adapter, ...]

    @property
    def commits(self) -> dict[str, str]:
        """By a checkpoint's position, and by `adapter NAME`."""
        found = {str(index): checkpoint.location.commit for index, checkpoint in enumerate(self.checkpoints)}
        found |= {f"adapter {adapter.name}": adapter.location.commit for adapter in self.adapters}
        return {key: commit for key, commit in found.items() if commit}

    def fit(self, fleet: Fleet) -> Model:
        return fit_model(self.args, self.checkpoints, fleet, self.adapters)

    def extend(self, model: Model, fleet: Fleet) -> Model:
        """The model's placements and context stay as they are, since its engines must not restart."""
        args = self.args.model_copy(update={"context": model.placements[0].context})
        try:
            fresh = fit_model(args, self.checkpoints, fleet, self.adapters)
        except ConfigError:
            return model  # A pool that it names is not in the catalog, and has been forgotten.
        placements = list(model.placements)
        homes = {(p.entry, p.pool.name) for p in placements}
        for new in fresh.placements:
            if (new.entry, new.pool.name) not in homes:
                names = (f"{new.format}-{new.pool.name}" + f"-{n}" * (n > 1) for n in count(1))
                placements.append(replace(new, name=next(n for n in names if all(p.name != n for p in placements))))
        placements.sort(key=lambda placement: placement.preference)
        return replace(model, placements=tuple(placements), rejected=fresh.rejected)
