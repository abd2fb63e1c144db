"""Steady requests to simulated engines."""

import asyncio
import random
import threading
from collections import Counter

from mixfleet.bench.load import Shot, fire, session
from mixfleet.engines.simulated.text import token


class Traffic(threading.Thread):
    """Each answer is checked token by token."""

    def __init__(self, url, users=16, headers=None):
        super().__init__(daemon=True)
        self._users_wanted, self._headers = users, headers
        self.url, self.verdicts, self.stopping = url, Counter(), False

    def run(self):
        asyncio.run(self._users())

    async def _users(self):
        async with session(self.url, self._headers) as client:
            await asyncio.gather(*(self._user(client, random.Random(seed)) for seed in range(self._users_wanted)))

    async def _user(self, client, source):
        while not self.stopping:
            prompt, output = source.randint(1, 50), source.choice([2, 5, 10, 20, 100])
            body = {"model": "chat", "messages": [{"role": "user", "content": "word" * prompt}], "max_tokens": output}
            body |= {"stream": True, "stream_options": {"include_usage": True}} if source.random() < 0.7 else {}
            try:
                (sample,) = await asyncio.wait_for(fire(client, [Shot("/v1/chat/completions", body)]), 120)
            except TimeoutError:
                self.verdicts["hung"] += 1
                continue
            whole = (sample.text, sample.input_tokens, sample.output_tokens, sample.finish_reason)
            right = ("".join(map(token, range(prompt, prompt + output))), prompt, output, "length")
            self.verdicts[
                "whole" if whole == right else f"error {sample.error}" if sample.error else "wrong or cut short"
            ] += 1
