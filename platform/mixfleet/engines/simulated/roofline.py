"""How long the simulated engine takes. This is a model of a card, not a measurement of one."""

from dataclasses import dataclass

from mixfleet.scheduling.placement import Placement

_FIXED_S = 0.002
_BANDWIDTH_USED = 0.8
_COMPUTE_USED = 0.5
_RESERVED_BYTES = 3e9
_CPU_MEMORY_BYTES = 64e9


@dataclass(frozen=True)
class Roofline:
    base_s: float
    cached_token_s: float
    """For each token in the cache of the requests that are decoding."""
    token_s: float
    """For each token in the step."""
    cache_tokens: int


def roofline(placement: Placement, speed: float = 1) -> Roofline:
    layout = placement.layout
    per_token = layout.cache_bytes_per_token
    bandwidth = _BANDWIDTH_USED * placement.peak_bandwidth
    memory = placement.pool.memory_mib * 2**20 * placement.gpus or _CPU_MEMORY_BYTES
    room = (memory - layout.weight_bytes - _RESERVED_BYTES) / max(per_token, 1)
    return Roofline(
        base_s=(_FIXED_S + layout.weight_bytes / bandwidth) / speed,
        cached_token_s=per_token / bandwidth / speed,
        token_s=2 * placement.checkpoint.active_parameters / (_COMPUTE_USED * placement.peak_flops) / speed,
        cache_tokens=max(int(room), placement.context),
    )
