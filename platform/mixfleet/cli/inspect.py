"""`mixfleet inspect`."""

from typing import Annotated

import typer

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.cli.output import AsJson, print_json, print_table, say
from mixfleet.hardware.pools import known_pools
from mixfleet.scheduling.memory import GIB
from mixfleet.scheduling.support import support


def inspect(
    source: Annotated[str, typer.Argument(help="A Hub id, a folder or a GGUF file.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    as_json: AsJson = False,
) -> None:
    """Read a checkpoint's format and memory needs from its metadata."""
    checkpoint = read_checkpoint(source, revision)
    format = checkpoint.format
    pools = {pool.generation: pool for pool in known_pools()}
    runs = {
        name: support(format, pool, "llama.cpp" if format.name == "gguf" else "vllm") for name, pool in pools.items()
    }
    facts = {
        "source": source,
        "commit": checkpoint.location.commit,
        "task": checkpoint.task,
        "format": format.name,
        "weights": format.weights,
        "activations": format.activations,
        "quantization": format.method,
        "parameters": checkpoint.parameters,
        "weights_gib": round(checkpoint.weight_bytes / GIB, 2),
        "weights_estimated": not checkpoint.weight_files,
        "context": checkpoint.max_context,
        "kv_bytes_per_token": checkpoint.cache.bytes_per_token,
        "kv_bytes_at_full_context": checkpoint.cache.bytes_per_card(checkpoint.max_context or 0),
        "kv_cache": "fp8" if format.fp8_cache else "16-bit",
    }
    if as_json:
        print_json(facts | {"generations": {name: verdict.level for name, verdict in runs.items()}})
    else:
        for name, value in facts.items():
            if value is not None:
                say(f"{name:<26}{value:,}" if type(value) is int else f"{name:<26}{value}")
        say()
        print_table(
            ("generation", "runs", "why"),
            ((name, v.level, v.reason.replace(str(pools[name]), name)) for name, v in runs.items()),
        )
    raise typer.Exit(int(all(verdict.level == "refused" for verdict in runs.values())))
