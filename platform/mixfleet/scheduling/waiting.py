"""The requests that wait at the gateway, and the order in which they go."""

import heapq
import itertools
from collections import deque

from mixfleet.scheduling.job import Job, Standing


class Line:
    """The requests of one key that may use the same replicas. One that has left is dropped when met."""

    def __init__(self) -> None:
        self.length = 0
        self._order = itertools.count()
        self._cheapest: list[tuple[float, int, Job]] = []
        self._oldest: dict[Standing, deque[Job]] = {"on time": deque(), "late": deque(), "flex": deque()}

    @property
    def only_flex(self) -> bool:
        return not self.oldest("on time") and not self.oldest("late")

    def add(self, job: Job, standing: Standing) -> None:
        self.length += job.standing == "new"
        job.standing = standing
        self._oldest[standing].append(job)
        if standing == "on time":
            if len(self._cheapest) > 2 * self.length + 64:
                self._cheapest = [item for item in self._cheapest if item[2].standing == "on time"]
                heapq.heapify(self._cheapest)
            heapq.heappush(self._cheapest, (job.cost_s, next(self._order), job))

    def cheapest(self) -> Job | None:
        while self._cheapest and self._cheapest[0][2].standing != "on time":
            heapq.heappop(self._cheapest)
        return self._cheapest[0][2] if self._cheapest else None

    def oldest(self, standing: Standing) -> Job | None:
        jobs = self._oldest[standing]
        while jobs and jobs[0].standing != standing:
            jobs.popleft()
        return jobs[0] if jobs else None
