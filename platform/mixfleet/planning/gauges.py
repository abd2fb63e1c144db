"""The fleet's status, as gauges."""

from mixfleet.status import FleetStatus
from mixfleet.telemetry.metrics import SERVED, Metric

_CARD = ("host", "pool", "card")


def gauges(fleet: FleetStatus) -> list[Metric]:
    def gauge(name: str, description: str, labels: tuple[str, ...] = SERVED, unit: str = "") -> Metric:
        made.append(Metric(f"mixfleet.{name}", "gauge", unit, description, labels))
        return made[-1]

    made: list[Metric] = []
    gauge("problems", "What `mixfleet status` would report.", ()).values[()] = len(fleet.problems)
    waiting = gauge("requests.waiting", "Held at gateways.", ("model",))
    running = gauge("requests.running", "Sent to replicas.")
    wanted = gauge("replicas.wanted", "What the planner asks for.")
    ready = gauge("replicas.ready", "Taking requests.")
    degraded = gauge("replicas.degraded", "Far slower than they should be.")
    cache = gauge("cache.usage", "Of the fullest replica's KV cache.", unit="1")
    for model in fleet.models:
        waiting.values[model.name,] = model.waiting
        for placement in model.placements:
            served = (model.name, placement.format, placement.pool)
            wanted.values[served] += placement.wanted
            ready.values[served] += placement.ready
            running.values[served] += sum(replica.requests for replica in placement.replicas)
            degraded.values[served] += sum(bool(replica.degraded) for replica in placement.replicas)
            if uses := [replica.cache_use for replica in placement.replicas if replica.cache_use is not None]:
                cache.values[served] = max(uses)
    memory = gauge("card.memory.used", "As NVML reports it.", _CARD, "By")
    power = gauge("card.power", "As NVML reports it.", _CARD, "W")
    temperature = gauge("card.temperature", "As NVML reports it.", _CARD, "Cel")
    for pool in fleet.pools:
        for card in pool.cards:
            used = None if card.used_mib is None else card.used_mib << 20
            for metric, value in ((memory, used), (power, card.power_w), (temperature, card.temperature_c)):
                if value is not None:
                    metric.values[card.host, pool.name, card.uuid] = value
    return made
