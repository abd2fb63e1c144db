"""What is known about cards. A new card is one new row.

Names and memory are as nvidia-smi prints them. Bandwidth and dense 16-bit rates are nominal
data-sheet figures, none measured here: they are only a first guess at a replica's speed.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class KnownCard:
    model: str
    sm: int
    memory_mib: int
    bandwidth_gbs: float
    tflops: float
    names: tuple[str, ...]


_PRO_6000_NAMES = (
    "RTX PRO 6000 Blackwell Server Edition",
    "RTX PRO 6000 Blackwell Workstation Edition",
    "RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    "RTX PRO 6000 Blackwell",
    "RTX PRO 6000",
)

CARDS = (
    KnownCard("p100", 60, 16384, 732, 19, ("P100-PCIE-16GB", "P100-SXM2-16GB")),
    KnownCard("p40", 61, 23040, 346, 12, ("P40",)),
    KnownCard("v100-16gb", 70, 16384, 900, 112, ("V100-PCIE-16GB", "V100-SXM2-16GB")),
    KnownCard("v100-32gb", 70, 32768, 900, 112, ("V100-PCIE-32GB", "V100-SXM2-32GB")),
    KnownCard("t4", 75, 15360, 320, 65, ("T4",)),
    KnownCard("a100-40gb", 80, 40960, 1555, 312, ("A100-SXM4-40GB", "A100-PCIE-40GB")),
    KnownCard("a100-80gb", 80, 81920, 1935, 312, ("A100-SXM4-80GB", "A100 80GB PCIe")),
    KnownCard("a10", 86, 23028, 600, 125, ("A10",)),
    KnownCard("a10g", 86, 23028, 600, 70, ("A10G",)),
    KnownCard("rtx-3090", 86, 24576, 936, 71, ("RTX 3090",)),
    KnownCard("rtx-a4500", 86, 20470, 640, 95, ("RTX A4500",)),
    KnownCard("l4", 89, 23034, 300, 121, ("L4",)),
    KnownCard("l40s", 89, 46068, 864, 366.5, ("L40S",)),
    KnownCard("rtx-6000", 89, 49140, 960, 364, ("RTX 6000 Ada Generation",)),
    KnownCard("rtx-4090", 89, 24564, 1008, 165, ("RTX 4090",)),
    KnownCard("h100", 90, 81559, 3350, 989, ("H100 80GB HBM3", "H100")),
    KnownCard("h100-pcie", 90, 81559, 2000, 756, ("H100 PCIe",)),
    KnownCard("h100-nvl", 90, 95830, 3900, 835, ("H100 NVL",)),
    KnownCard("h200", 90, 143771, 4800, 989, ("H200", "H200 NVL")),
    KnownCard("b200", 100, 183359, 7700, 2250, ("B200",)),
    KnownCard("rtx-5090", 120, 32607, 1792, 209, ("RTX 5090",)),
    KnownCard("rtx-pro-6000", 120, 97887, 1597, 467.75, _PRO_6000_NAMES),
    KnownCard("rtx-pro-5000", 120, 48935, 1344, 258, ("RTX PRO 5000 Blackwell",)),
    KnownCard("rtx-pro-4500", 120, 32623, 896, 203, ("RTX PRO 4500 Blackwell",)),
    # Shares 128 GB with the CPU, and NVML reports no size. A fifth is left to the system.
    KnownCard("gb10", 121, 98304, 273, 125, ("GB10",)),
)

# Each generation and its range of compute capabilities, oldest first.
GENERATIONS = {
    "pascal": range(60, 70),
    "volta": range(70, 75),
    "turing": range(75, 80),
    "ampere": range(80, 89),
    "ada": range(89, 90),
    "hopper": range(90, 100),
    "blackwell": range(100, 130),
}


def generation_of(sm: int) -> str:
    return next((name for name, span in GENERATIONS.items() if sm in span), f"sm{sm}")


def words_of(name: str) -> tuple[str, ...]:
    """The words that tell one card from another, whatever the case, spacing and brand."""
    return tuple(w for w in re.findall(r"[a-z0-9]+", name.lower()) if w not in ("nvidia", "tesla", "geforce"))


_BY_WORDS = {words_of(name): card for card in CARDS for name in card.names}


def known_card(name: str) -> KnownCard | None:
    return _BY_WORDS.get(words_of(name))
