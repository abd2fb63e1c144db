"""What drivers, CUDA versions and cards require of each other, by NVIDIA's release notes."""

from collections.abc import Iterator, Mapping

from mixfleet.hardware.pools import Card

Version = tuple[int, ...]

# The first driver branch for each major version of CUDA, and for each compute capability and later.
CUDA_NEEDS = {11: 450, 12: 525, 13: 580}
_CARD_NEEDS = ((100, 570), (89, 520), (86, 455), (80, 450), (75, 410))
_NAMED_CARD_NEEDS = {"rtx pro 4500 blackwell server edition": 595}
LAST_BRANCH_BEFORE_TURING = 580
VLLM_WHEEL_CUDA = 13
# The wheel has FlashAttention only as PTX for these cards, and compiling it takes CUDA 13.2's driver.
SM_120_ATTENTION_NEEDS = 595


def version(text: str) -> Version:
    return tuple(int(part) for part in text.split(".") if part.isdecimal()) or (0,)


def branch_for(card: Card) -> int:
    named = _NAMED_CARD_NEEDS.get(card.name.lower().removeprefix("nvidia "), 0)
    return named or next((branch for sm, branch in _CARD_NEEDS if card.sm >= sm), 0)


def differing_drivers(by_host: Mapping[str, str | None]) -> Iterator[str]:
    hosts: dict[str, list[str]] = {}
    for host, driver in by_host.items():
        if driver:
            hosts.setdefault(driver, []).append(host)
    if len(hosts) > 1:
        found = "; ".join(f"{driver} on {', '.join(sorted(names)[:4])}" for driver, names in sorted(hosts.items()))
        yield f"Drivers differ between hosts ({found}). That works, but speeds may differ too."
