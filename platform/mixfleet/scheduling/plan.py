"""Place all of a config's models on a fleet, and say why nothing went elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.minimums import Claim, hold_minimums
from mixfleet.scheduling.placement import Placement, Rejection


@dataclass(frozen=True)
class Plan:
    placements: dict[Placement, int]
    rejected: list[Rejection]
    warnings: list[str]
    problems: list[str]
    """Models and checkpoints that would not be served as the config asks."""


def make_plan(claims: Sequence[Claim], fleet: Fleet) -> Plan:
    allocation = hold_minimums([claim for claim in claims if claim.model.placements], fleet)
    plan = Plan({}, [], [], [])
    for claim in claims:
        model = claim.model
        plan.rejected.extend(model.rejected)
        if not model.placements:
            plan.problems.append(model.explain())
            continue
        plan.warnings.extend((*model.warnings, *model.absences(fleet)))
        if model.name in allocation.unmet:
            plan.problems.append(f"{model.name}: {allocation.unmet[model.name]}.")
        for entry in model.entries:
            home = next((p for p in entry if allocation.counts.get(p)), entry[0])
            if home.pool.name in fleet:
                plan.placements[home] = allocation.counts.get(home, 0)
            plan.rejected.extend(_passed_over(other, home) for other in entry if other is not home)
        plan.warnings.extend(_risks({p: plan.placements[p] for p in model.placements if p in plan.placements}, fleet))
    return plan


def _passed_over(other: Placement, home: Placement) -> Rejection:
    if other.preference < home.preference:
        reason = "its cards are needed for other minimums"
    elif other.reluctance > home.reluctance:
        reason = other.support.reason
    elif other.pool.age > home.pool.age:
        reason = f"it fits, but {home.pool.name} is older, and newer cards are kept for what needs them"
    else:
        reason = f"it fits, but {home.pool.name} takes fewer or smaller cards"
    return Rejection(other.model, other.checkpoint.source, other.pool.name, reason)


def _risks(counts: dict[Placement, int], fleet: Fleet) -> Iterator[str]:
    used = {placement: count for placement, count in counts.items() if count}
    for placement in counts:
        if placement.caveat:
            yield f"{placement.model}: {placement.caveat}."
    if not used or len({node.host for site in fleet.values() for node in site.nodes}) == 1:
        return
    model = next(iter(used)).model
    hosts = {node.host for p in used for node in fleet[p.pool.name].nodes if len(node.cards) >= p.gpus}
    if len(hosts) == 1:
        yield f"{model}: the loss of one host, {hosts.pop()}, would take it down."
    elif sum(used.values()) == 1:
        yield f"{model}: the loss of one host would take it down until it starts again. Set `min: 2` to prevent that."
