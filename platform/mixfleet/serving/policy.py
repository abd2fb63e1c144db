"""The autoscaling policy of every placement. Serve copies this module by value, so it holds no state."""

from typing import Any

from ray.serve.config import AutoscalingContext


class FollowPlanner:
    def __init__(self, build: str) -> None:
        """`build` differs each time. After a failed build, Serve calls a policy again only if it changed."""

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        from mixfleet.serving.targets import TARGETS

        running = frozenset(replica.unique_id for replica in context.running_replicas)
        target = TARGETS.get((context.app_name or "", context.deployment_name), running)
        if target is None:
            return context.target_num_replicas, {}
        # Serve cannot be told which replica to stop. The chosen one exits, and counts until it has.
        return target.replicas + len(target.leaving & running), {}
