"""What a router has learned about a model's requests."""

import math

from mixfleet.scheduling.job import Job, Outcome

_MEMORY = 300
_BANDS_PER_DOUBLING = 2


class Mean:
    """Of the last few hundred samples. The guess counts as `worth` of them."""

    def __init__(self, guess: float, worth: float = 1) -> None:
        self.value = guess
        self._samples = worth

    def add(self, sample: float) -> None:
        self._samples = min(self._samples + 1, _MEMORY)
        self.value += (sample - self.value) / self._samples


class Traffic:
    """Prompts of like length tend to come from one application, and to get answers of like length."""

    def __init__(self) -> None:
        self.output = Mean(200, worth=5)
        self.uncached = Mean(1)
        """The share of prompt tokens that have to be read."""
        self._tokens, self._characters = Mean(1), Mean(4)
        self._output_by_band: dict[int, Mean] = {}
        self._fills_limit = Mean(0.2)

    def estimate(self, job: Job, context: int, generates: bool) -> None:
        job.prompt = max(1.0, job.size * self._tokens.value / self._characters.value)
        if generates:
            job.prompt = min(job.prompt, context)
            job.output = self._output_by_band.get(_band(job), self.output).value
            if job.most_output is not None:
                most = min(job.most_output, context)
                # A limit says how long the answer will be only where answers usually reach it.
                job.output = most if self._fills_limit.value > 0.5 else min(job.output, most)

    def learn(self, job: Job, outcome: Outcome) -> None:
        if outcome.prompt:
            self._tokens.add(outcome.prompt)
            self._characters.add(max(1, job.size))
        if outcome.output:
            self.output.add(outcome.output)
            if (band := _band(job)) not in self._output_by_band:
                self._output_by_band[band] = Mean(self.output.value, worth=3)
            self._output_by_band[band].add(outcome.output)
            if job.most_output is not None:
                self._fills_limit.add(outcome.output >= job.most_output)


def _band(job: Job) -> int:
    return int(_BANDS_PER_DOUBLING * math.log2(max(job.size, 64)))
