"""Whether a set of replicas fits a pool, with each replica whole in one host."""

from collections import Counter
from functools import lru_cache

Items = tuple[tuple[int, int], ...]
"""Sizes and how many there are of each, largest first."""

CARD = 10_000
"""Ray counts shares of a card in these units."""
_LARGEST_EXACT_SEARCH = 24


def units(gpus: float) -> int:
    return round(gpus * CARD)


@lru_cache(maxsize=1 << 14)
def packs(replicas: Items, hosts: Items) -> bool:
    """`replicas` are sized in `units`, and `hosts` in cards."""
    whole = tuple((size // CARD, count) for size, count in replicas if size >= CARD)
    shares = tuple((size, count) for size, count in replicas if 0 < size < CARD)
    spare = _total(hosts) - _total(whole)
    # Single cards fit wherever one is spare, so only the larger replicas need a search.
    large = tuple(item for item in whole if item[0] > 1)
    return spare >= 0 and _fits(shares, ((CARD, spare),)) and _fits(large, hosts)


def _total(items: Items) -> int:
    return sum(size * count for size, count in items)


@lru_cache(maxsize=1 << 14)
def _fits(items: Items, bins: Items) -> bool:
    if _total(items) > _total(bins):
        return False
    if _best_fit(items, bins):
        return True
    if sum(count for _, count in items) > _LARGEST_EXACT_SEARCH:
        return False
    (size, count), *smaller = items
    rest = ((size, count - 1), *smaller) if count > 1 else tuple(smaller)
    for room, available in bins:
        if room >= size and available:
            after = Counter(dict(bins))
            after.update({room: -1, room - size: 1})
            if _fits(rest, tuple(sorted((+after).items()))):
                return True
    return False


def _best_fit(items: Items, bins: Items) -> bool:
    free = Counter(dict(bins))
    for size, left in items:
        for room in sorted(room for room in free if room >= size):
            each = room // size
            filled = min(free[room], left // each)
            free.update({room: -filled, room - each * size: filled})
            left -= filled * each
            if left and free[room]:
                free.update({room: -1, room - left * size: 1})
                left = 0
        if left:
            return False
    return True
