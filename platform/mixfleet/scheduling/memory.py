"""What a checkpoint takes on a card, and how much cache is left.

vLLM's published start-up logs show 1 to 3 GiB in use beside weights and cache for models with a
hidden size of 4,096 to 5,120, and CUDA seeing about 0.6 GiB less of a card than NVML does.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.hardware.pools import Pool

GIB = 1 << 30
_HIDDEN_FROM_CUDA = 0.6 * GIB
_HEADROOM = 0.03
_CONTEXT_STEP = 256
_LONGEST_CONTEXT = 1 << 26


@dataclass(frozen=True)
class Layout:
    """One replica of a checkpoint over `gpus` cards of a pool, or over a share of one."""

    checkpoint: Checkpoint
    pool: Pool
    gpus: float
    parallel: Literal["tensor", "pipeline"]
    weight_bytes: int
    cache_element_bytes: int = 2

    @property
    def cards(self) -> int:
        return max(1, int(self.gpus))

    @property
    def cache_bytes_per_token(self) -> float:
        """Over all its cards, in the cache's own number format."""
        return self.checkpoint.cache.bytes_per_token * self.cache_element_bytes / 2

    @property
    def usable_bytes(self) -> float:
        """On each card."""
        return (self.pool.memory_mib * 2**20 - _HIDDEN_FROM_CUDA) * min(self.gpus, 1) * (1 - _HEADROOM)

    def needed_bytes(self, context: int) -> float:
        """On each card, with one request of the whole context."""
        overhead = min(0.75 + 1.75 * self.checkpoint.hidden / 4096, 5) * GIB
        return self.weight_bytes / self.cards + overhead + self._cache_bytes(context)

    def holds(self, context: int) -> bool:
        return self.pool.is_cpu or self.needed_bytes(context) <= self.usable_bytes

    def longest_context(self) -> int:
        contexts = range(_CONTEXT_STEP, _LONGEST_CONTEXT, _CONTEXT_STEP)
        return _CONTEXT_STEP * bisect_right(contexts, False, key=lambda context: not self.holds(context))

    def cache_tokens(self, context: int) -> int | None:
        """Tokens that fit at once, counted as vLLM does: requests of the whole context, times its length."""
        per_request = self._cache_bytes(context)
        if self.pool.is_cpu or not per_request:
            return None
        return int(context * (1 + (self.usable_bytes - self.needed_bytes(context)) / per_request))

    def _cache_bytes(self, context: int) -> float:
        tensor = self.cards if self.parallel == "tensor" else 1
        per_card = self.checkpoint.cache.bytes_per_card(context, tensor, self.cache_element_bytes)
        return per_card * tensor / self.cards


def splits(checkpoint: Checkpoint, parallel: str, most: int) -> list[int]:
    """The numbers of cards, up to `most`, that the model can be divided over."""
    if parallel == "pipeline":
        return list(range(1, min(most, checkpoint.layers) + 1))
    heads, kv_heads = checkpoint.heads, checkpoint.kv_heads
    return [n for n in range(1, most + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
