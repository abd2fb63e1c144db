"""Explain why an engine did not start, from what it printed."""

import re
from collections.abc import Sequence

from mixfleet.errors import Lasting, StartError

# What engines print, where a second try would end the same way, and what to do.
_CAUSES: tuple[tuple[str, Lasting, str], ...] = (
    (r"unrecognized arguments.*|error: (invalid )?argument.*|No such option.*", "anywhere", "Correct engine.args"),
    (r"[Ee]rror:? 80[34]\b.*|unsupported display driver.*", "on this host", "Run `mixfleet doctor` on that host"),
    (r"no kernel image is available.*|driver.* is too old.*", "on this host", "Run `mixfleet doctor` on that host"),
    (r"Minimum capability:.*|.*VLLM_STRICT_QUANT_SCHEME=1 forbids.*", "on this host", "Name another pool"),
    (r"trust_remote_code=True.*", "anywhere", "If you trust that code, set `trust-remote-code` in engine.args"),
    (
        r"User-specified max_model_len.*|To serve at least one request.*",
        "on this host",
        "Lower `context`, or raise `gpus`",
    ),
    (r"(ModuleNotFound|Import)Error: .*", "on this host", "Repair the engine's installation"),
    (r"CUDA out of memory.*|cudaMalloc failed.*", None, "Lower `context`, or free the card"),
)
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception)\b: .*|\berror\b.*", re.IGNORECASE)
_RESTATEMENT = "See root cause above"


def died(code: int, lines: Sequence[str]) -> StartError:
    ending = f"the engine was killed by signal {-code}" if code < 0 else f"the engine exited with code {code}"
    tail = [line for line in lines[-200:] if line.strip() and _RESTATEMENT not in line and "WARNING" not in line]
    for pattern, lasting, fix in _CAUSES:
        for line in reversed(tail):
            if code > 0 and (found := re.search(pattern, line)):
                return StartError(f"{ending}: {found[0][:300].rstrip('.')}. {fix}", lasting)
    last = next((found[0] for line in reversed(tail) if (found := _ERROR_LINE.search(line))), "".join(tail[-1:]))
    return StartError(f"{ending}: {last[:300]}" if last and code > 0 else ending)


def hung(cards: Sequence[str], seconds: float, lines: Sequence[str]) -> StartError:
    message = f"the engine did not answer within {seconds:.0f} s; its last line was `{''.join(lines[-1:])[:200]}`"
    if len(cards) > 1:
        message += (
            f". A start over several cards usually hangs on the link between them ({', '.join(cards)}): check "
            "`nvidia-smi topo -m` and the IOMMU and ACS settings, or try NCCL_P2P_DISABLE=1 in engine.env"
        )
    return StartError(
        f"{message}. If it only needs longer, raise engine.start_timeout_s", "on this host" if len(cards) > 1 else None
    )
