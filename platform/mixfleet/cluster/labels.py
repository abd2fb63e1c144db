"""How a Ray node says what it is: a `pool:` resource to pin deployments by, and labels for the rest."""

from typing import Any

from mixfleet.hardware.pools import Node, Pool, known_pools
from mixfleet.state import release

HEAD = {"node:__internal_head__": 0.001}
_PREFIX = "mixfleet/"
_POOL_FIELDS = ("sm", "memory_mib", "bandwidth_gbs", "tflops")


def pool_resource(pool: Pool) -> dict[str, float]:
    """What one replica asks for. Its cards are counted as Ray's GPUs."""
    return {f"pool:{pool.name}": 0.001}


def on_host(host: str) -> dict[str, str]:
    return {f"{_PREFIX}host": host}


def resources_of(node: Node) -> dict[str, float]:
    return {f"pool:{node.pool.name}": max(1, len(node.cards))}


def labels_of(node: Node) -> dict[str, str]:
    labels = {"host": node.host, "driver": node.driver or "", "described": str(node.described).lower()}
    labels["release"] = release()
    labels |= {name: f"{getattr(node.pool, name):.10g}" for name in _POOL_FIELDS}
    labels |= {f"card-{index}": uuid for index, uuid in enumerate(node.cards)}
    return {_PREFIX + key: value for key, value in labels.items() if value}


def node_from(entry: dict[str, Any]) -> Node | None:
    """From an entry of `ray.nodes()`. A node that was started by other means has only its resource."""
    name = next((key.removeprefix("pool:") for key in entry["Resources"] if key.startswith("pool:")), None)
    labels = {key.removeprefix(_PREFIX): value for key, value in entry["Labels"].items() if key.startswith(_PREFIX)}
    if name and "sm" in labels:
        sm, memory_mib, bandwidth, tflops = (float(labels[field]) for field in _POOL_FIELDS)
        pool = Pool(name, int(sm), int(memory_mib), bandwidth, tflops)
    elif known := next((pool for pool in known_pools() if pool.name == name), None):
        pool = known
    else:
        return None
    cards = tuple(labels.get(f"card-{index}", str(index)) for index in range(int(entry["Resources"].get("GPU", 0))))
    host = labels.get("host", entry["NodeManagerHostname"])
    return Node(
        host,
        pool,
        cards,
        labels.get("driver"),
        labels.get("described") == "true",
        entry["NodeID"],
        labels.get("release"),
    )


def live_nodes() -> list[Node]:
    import ray

    nodes = filter(None, (node_from(entry) for entry in ray.nodes() if entry["Alive"]))
    return sorted(nodes, key=lambda node: (node.host, node.pool.name))


def node_of_this_process() -> Node:
    import ray

    here = ray.get_runtime_context().get_node_id()
    return next(node for node in live_nodes() if node.key == here)


def head_id() -> str:
    return str(_head()["NodeID"])


def head_host() -> str | None:
    host: str | None = _head()["Labels"].get(f"{_PREFIX}host")
    return host


def nodes_beside(node: str) -> set[str]:
    """Those that share its address, and so its ports."""
    import ray

    addresses = {entry["NodeID"]: entry["NodeManagerAddress"] for entry in ray.nodes()}
    return {other for other, address in addresses.items() if address == addresses[node]}


def _head() -> Any:
    import ray

    return next(entry for entry in ray.nodes() if entry["Alive"] and HEAD.keys() <= entry["Resources"].keys())
