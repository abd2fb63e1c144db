"""`llama-server`, for GGUF and for the cards that vLLM has dropped."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar

from mixfleet.engines.engine import Engine, Flags, Kernel, Launch, StartLog, spell
from mixfleet.scheduling.placement import Placement

_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_BUFFER = re.compile(r"(\S+) model buffer size =")
_NO_GPU = "no usable GPU found"
_SLOTS = 4
_TRACE_VERBOSITY = 4


class LlamaCpp(Engine):
    program = "llama-server"
    install = "Install llama.cpp"
    variable = "MIXFLEET_LLAMA_SERVER"
    help_args = ("--help",)
    reports_kernels = True
    reserved: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("host", "port", "api-key"), "the gateway's args"),
        "model": "`checkpoints`",
        "alias": "`name`",
        "ctx-size": "`context`",
    }

    def arguments(self, launch: Launch) -> list[str]:
        placement = launch.placement
        flags: Flags = {"model": launch.weights, "host": launch.socket, "alias": placement.model}
        # The slots share one cache, so any one request may use the whole context.
        flags |= {"ctx-size": placement.context, "parallel": _SLOTS, "kv-unified": True, "metrics": True}
        # Left to itself it moves layers to the CPU until the model fits, and says so only at this verbosity.
        flags |= {"n-gpu-layers": 0 if placement.pool.is_cpu else 9999, "fit": "off"}
        flags |= {"verbosity": _TRACE_VERBOSITY, "no-webui": True, "no-slots": True, "offline": True}
        if placement.task != "generate":
            batch = min(placement.context, 8192)
            flags |= {"batch-size": batch, "ubatch-size": batch}
            flags["embeddings" if placement.task == "embed" else "reranking"] = True
        flags = {flag: value for flag, value in flags.items() if launch.build.has(flag)}
        return spell(flags | placement.engine_args.args, launch.build)

    def environment(self, launch: Launch) -> dict[str, str]:
        """With a back-end library that it cannot find, it would use the CPU without a word."""
        program = Path(os.path.realpath(launch.build.command[0])).parent
        folders = (program, program.parent / "lib", program.parent / "lib64", program.parent / "lib/ollama")
        found = [path for folder in folders for path in sorted(folder.glob("libggml-cuda.so*"))]
        named = {"GGML_BACKEND_PATH": str(found[0])} if found and launch.cards else {}
        return named | launch.placement.engine_args.env

    def most_running(self, placement: Placement) -> int:
        slots = placement.engine_args.args.get("parallel")
        return slots if isinstance(slots, int) and slots > 0 else _SLOTS

    def read_log(self, lines: Iterable[str]) -> StartLog:
        log = StartLog()
        for line in lines:
            if (layers := _OFFLOADED.search(line)) and int(layers[1]) < int(layers[2]):
                log.spills.append(layers[0])
            elif _NO_GPU in line:
                log.spills.append(_NO_GPU)
            elif (buffer := _BUFFER.search(line)) and Kernel("weights", buffer[1]) not in log.kernels:
                log.kernels.append(Kernel("weights", buffer[1]))
        if log.kernels and all(kernel.name.startswith(("CPU", "BLAS", "AMX")) for kernel in log.kernels):
            log.spills.append(f"its weights are all in {', '.join(k.name for k in log.kernels)} buffers")
        return log
