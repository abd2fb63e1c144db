"""Judge whether a started engine runs where and how it was planned to.

A check fails only on evidence against. With none to be had, it is reported as unverified.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from mixfleet.engines.engine import Kernel, StartLog
from mixfleet.engines.kinds import ENGINES
from mixfleet.hardware.nvml import CardState
from mixfleet.scheduling.memory import GIB
from mixfleet.scheduling.placement import Placement

# Engines skip some stored tensors, pipeline stages are uneven, and sizes may be estimates.
_LEAST_ON_CARD = 0.7
_WEIGHT_ONLY = re.compile(r"marlin|w\da16|wna16", re.IGNORECASE)
_OFFLOAD_FLAGS = ("cpu-offload-gb", "offload-group-size", "cpu-moe", "n-cpu-moe")


@dataclass
class Verdict:
    wrong_cards: list[str] = field(default_factory=list)
    slow: list[str] = field(default_factory=list)
    """Spills and fallbacks that were not planned. Only `allow_fallback` lets a replica serve with one."""
    unverified: list[str] = field(default_factory=list)


def judge(
    placement: Placement,
    cards: Collection[str],
    pids: Collection[int],
    states: Mapping[str, CardState] | None,
    log: StartLog,
) -> Verdict:
    """`states` has every card of the host, and is None where the cards are only described."""
    verdict = Verdict()
    if placement.engine == "simulated":
        verdict.unverified.append("the engine is simulated")
    elif not placement.pool.is_cpu:
        if states is None:
            verdict.unverified.append("its cards are described, not real")
        else:
            _check_cards(placement, cards, pids, states, verdict)
            verdict.slow.extend(_spills(placement, log))
        verdict.slow.extend(_fallbacks(placement, log))
        if ENGINES[placement.engine].reports_kernels and not log.kernels:
            verdict.unverified.append("the engine printed no kernel table")
    return verdict


def _least_bytes(placement: Placement) -> float:
    requantized = "quantization" in placement.engine_args.args and placement.checkpoint.format.method == "none"
    return _LEAST_ON_CARD * placement.layout.weight_bytes / placement.layout.cards / (4 if requantized else 1)


def _check_cards(
    placement: Placement,
    cards: Collection[str],
    pids: Collection[int],
    states: Mapping[str, CardState],
    verdict: Verdict,
) -> None:
    ours = {
        uuid: [used for pid, used in state.processes.items() if pid in pids]
        for uuid, state in states.items()
        if state.processes and not state.processes.keys().isdisjoint(pids)
    }
    for uuid in ours.keys() - set(cards):
        verdict.wrong_cards.append(f"the engine runs on {uuid}, but was given {', '.join(cards)}")
    share = placement.layout.weight_bytes / placement.layout.cards
    for uuid in cards:
        state = states.get(uuid, CardState())
        if uuid in ours and None not in ours[uuid]:
            held: int | None = sum(filter(None, ours[uuid]))
        elif ours and uuid not in ours and state.processes is not None:
            held = 0
        else:
            # Whoever holds the card's memory, the weights cannot be in more than all of it.
            held = state.used_mib << 20 if state.used_mib else None
            verdict.unverified.append(f"NVML does not show the engine's processes on {uuid}, as in a container")
        if held is not None and held < _least_bytes(placement):
            verdict.slow.append(
                f"{uuid} holds {held / GIB:.1f} GiB of the {share / GIB:.1f} GiB of weights that belong there, "
                "so the model runs at least partly on the CPU"
            )


def _spills(placement: Placement, log: StartLog) -> Iterator[str]:
    for spill in log.spills:
        yield f"the model runs at least partly on the CPU: the engine says `{spill}`"
    for flag in _OFFLOAD_FLAGS:
        if placement.engine_args.args.get(flag):
            yield f"--{flag} keeps part of the model on the CPU"
    if log.loaded_bytes is not None and log.loaded_bytes < _least_bytes(placement):
        yield (
            f"the engine loaded {log.loaded_bytes / GIB:.1f} GiB onto a card, of "
            f"{placement.layout.weight_bytes / placement.layout.cards / GIB:.1f} GiB, so the rest is on the CPU"
        )


def _fallbacks(placement: Placement, log: StartLog) -> Iterator[str]:
    if placement.support.level == "fallback":
        return
    format = placement.checkpoint.format
    by_design = {s.weights for s in format.schemes if s.activations != s.weights}
    slow = [kernel for kernel in log.kernels if _is_fallback(kernel, by_design)]
    for kernel in slow:
        yield f"{kernel.layer} layers fell back to {kernel.name}, though {placement.support.reason}"
    for line in log.fallbacks:
        name = line.partition(" ")[0]
        expected = _WEIGHT_ONLY.search(name) and not _is_fallback(Kernel("linear", name), by_design)
        if not expected and name not in (kernel.name for kernel in slow):
            yield f"the engine fell back: `{line}`"


def _is_fallback(kernel: Kernel, by_design: set[str]) -> bool:
    if "emulation" in kernel.name.lower():
        return True
    if not _WEIGHT_ONLY.search(kernel.name) and "a=none" not in kernel.detail:
        return False
    # In a mixed checkpoint a weight-only kernel is right for one format and a fallback for another.
    said = f"{kernel.name} {kernel.detail.partition('a=')[0]}".lower().replace("float8", "fp8")
    named = {name for name in ("nvfp4", "mxfp4", "fp8") if name in said}
    return not (named <= by_design if named else by_design)
