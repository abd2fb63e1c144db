"""Decide, for each checkpoint of a model and each pool, whether it runs there and on how many cards."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from mixfleet.checkpoints.adapter import Adapter
from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.checkpoints.formats import BITS
from mixfleet.config.model import CheckpointArgs, EngineArgs, EngineKind, ModelArgs, Task
from mixfleet.errors import ConfigError, suggest
from mixfleet.hardware.catalog import GENERATIONS
from mixfleet.hardware.pools import Pool, known_pools
from mixfleet.scheduling.fleet import Fleet, Site
from mixfleet.scheduling.memory import GIB, Layout, splits
from mixfleet.scheduling.placement import Model, Placement, Rejection
from mixfleet.scheduling.support import BF16_SM, FP4_SM, FP8_SM, OLDEST_VLLM_SM, support

# With no `context`, cards are counted for this much, and the model then gets all that they hold.
LEAST_DEFAULT_CONTEXT = 8192
_CARDS_IN_AN_ABSENT_HOST = 8
# vLLM keeps these in 32 bits on a card with no BF16, as they overflow FP16.
_NO_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_SMALLER_FORMATS = (
    ("An FP8", "fp8", FP8_SM),
    ("An NVFP4", "nvfp4", FP4_SM),
    ("A 4-bit AWQ or GPTQ", "int4", OLDEST_VLLM_SM),
)


class _Unfit(Exception):
    """Says why a checkpoint cannot run on a pool."""


@dataclass(frozen=True)
class _Entry:
    index: int
    args: CheckpointArgs
    checkpoint: Checkpoint
    engine: EngineArgs
    sites: list[Site]
    adapters: tuple[Adapter, ...]


def fit_model(
    args: ModelArgs, checkpoints: Sequence[Checkpoint], fleet: Fleet, adapters: Sequence[Adapter] = ()
) -> Model:
    entries = [
        _Entry(
            index,
            entry,
            checkpoint,
            entry.engine.over(args.engine),
            _sites(args.name, entry.pool, fleet),
            tuple(adapters),
        )
        for index, (entry, checkpoint) in enumerate(zip(args.checkpoints, checkpoints, strict=True))
    ]
    task = args.task or _shared_task(args.name, checkpoints)
    limit = min(checkpoint.max_context or LEAST_DEFAULT_CONTEXT for checkpoint in checkpoints)
    flagged = [entry.engine.args.get("max-model-len") for entry in entries]
    if asked := args.context or next((length for length in flagged if isinstance(length, int) and length > 0), 0):
        for entry in entries:
            _check_context(args.name, entry, asked)
        return _fit(args, entries, fleet, task, asked, limits_context=True)
    model = _fit(args, entries, fleet, task, min(limit, LEAST_DEFAULT_CONTEXT), limits_context=False)
    # One context for all placements, so that no prompt fails on one pool and passes on another.
    context = min([limit, *(max(best.context, best.layout.longest_context()) for best, *_ in model.entries)])
    if not model.placements:
        return model
    uneven = any(checkpoint.max_context not in (context, None) for checkpoint in checkpoints)
    model = _fit(args, entries, fleet, task, context, limits_context=uneven)
    if context < limit:
        note = (
            f"{args.name}: its context is {context:,} tokens, not the checkpoint's {limit:,}, "
            "which needs more or larger cards. Set `context` to choose."
        )
        return replace(model, warnings=(*model.warnings, note))
    return model


def _fit(args: ModelArgs, entries: list[_Entry], fleet: Fleet, task: Task, context: int, limits_context: bool) -> Model:
    placements, rejected, warnings = [], [], []
    names: Counter[str] = Counter()
    for entry in entries:
        checkpoint = entry.checkpoint
        for site in entry.sites:
            try:
                engine = _engine(entry, site, task)
                verdict = support(checkpoint.format, site.pool, engine, entry.engine.args)
                if verdict.level == "refused":
                    raise _Unfit(verdict.reason)
                if verdict.level == "fallback" and not args.allow_fallback:
                    other = "an FP8" if site.pool.sm >= FP8_SM else "a 16-bit" if site.pool.sm >= BF16_SM else "an FP16"
                    raise _Unfit(f"{verdict.reason}. Add {other} checkpoint, or set allow_fallback")
                layout = _layout(entry, site, context)
            except _Unfit as reason:
                rejected.append(Rejection(args.name, checkpoint.source, site.pool.name, str(reason)))
                continue
            name = f"{checkpoint.format.name}-{site.pool.name}"
            names[name] += 1
            placements.append(
                Placement(
                    model=args.name,
                    name=name if names[name] == 1 else f"{name}-{names[name]}",
                    entry=entry.index,
                    layout=layout,
                    support=verdict,
                    task=task,
                    context=context,
                    limits_context=limits_context,
                    engine=engine,
                    engine_args=entry.engine,
                    allow_fallback=args.allow_fallback,
                    adapters=entry.adapters,
                )
            )
        for name in sorted(fleet.keys() - {site.pool.name for site in entry.sites}):
            why = f"the config names `{entry.args.pool}`"
            why = why if entry.args.pool else "the CPU is used only when named. Set `pool: cpu` to use it"
            rejected.append(Rejection(args.name, checkpoint.source, name, why))
        if not any(placement.entry == entry.index for placement in placements):
            warnings.extend(_what_would_fit(args.name, entry, context))
    placements.sort(key=lambda placement: placement.preference)
    return Model(args.name, tuple(placements), tuple(rejected), tuple(warnings))


def _sites(model: str, wanted: str | None, fleet: Fleet) -> list[Site]:
    if wanted is None:
        return [site for site in fleet.values() if not site.pool.is_cpu]
    check_pool_name(model, wanted, fleet)
    present = [site for site in fleet.values() if site.pool.matches(wanted)]
    return present or [Site(pool) for pool in known_pools() if pool.matches(wanted)]


def check_pool_name(model: str, name: str, present: Collection[str]) -> None:
    known = {*present, *GENERATIONS, *(pool.name for pool in known_pools())}
    if name not in known and not any(pool.startswith(f"{name}-") and name.startswith("sm") for pool in present):
        raise ConfigError(
            f"{model}: `{name}` is neither a pool nor a generation.{suggest(name, known)} "
            f"This fleet has: {', '.join(present) or 'no pools yet'}."
        )


def _shared_task(model: str, checkpoints: Sequence[Checkpoint]) -> Task:
    if len({checkpoint.task for checkpoint in checkpoints}) > 1:
        found = ", ".join(f"{checkpoint.source} is for {checkpoint.task}" for checkpoint in checkpoints)
        raise ConfigError(f"{model}: its checkpoints differ in task ({found}). Split them, or set `task`.")
    return checkpoints[0].task


def _check_context(model: str, entry: _Entry, asked: int) -> None:
    limit = entry.checkpoint.max_context
    extended = entry.engine.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") or any(
        flag.startswith(("hf-overrides", "rope-scal")) for flag in entry.engine.args
    )
    if limit and asked > limit and not extended:
        raise ConfigError(
            f"{model}: {entry.checkpoint.source} has a context of {limit:,} tokens at most. "
            f"Lower `context` from {asked:,}."
        )


def _engine(entry: _Entry, site: Site, task: Task) -> EngineKind:
    kind = entry.engine.kind
    if kind == "simulated" and site.nodes and not site.described and not site.pool.is_cpu:
        raise _Unfit("the simulated engine never runs on real cards. Remove engine.kind, or use `up --fleet`")
    if site.described and not entry.engine.command and kind != "simulated":
        # A rehearsal must refuse what the real engine would.
        real = _engine(entry, Site(site.pool), task)
        verdict = support(entry.checkpoint.format, site.pool, real, entry.engine.args)
        if verdict.level == "refused":
            raise _Unfit(verdict.reason)
        return "simulated"
    if kind is None and entry.checkpoint.format.method == "gguf":
        kind = "llama.cpp"
    elif kind is None:
        named_vllm = bool(entry.engine.command) and "transformers" not in " ".join(entry.engine.command)
        kind = "transformers" if site.pool.is_cpu and not named_vllm else "vllm"
    if entry.adapters and kind not in ("vllm", "simulated"):
        raise _Unfit(f"adapters need vLLM, not {kind}. Set engine.kind to vllm, or remove `adapters`")
    if kind == "transformers" and task != "generate":
        raise _Unfit(f"the transformers engine cannot {task}. Set engine.kind to vllm, or use a GGUF file")
    if kind == "transformers" and not site.pool.is_cpu:
        raise _Unfit("the transformers engine is for the CPU. Remove engine.kind, or set `pool: cpu`")
    return kind


def _loaded(entry: _Entry, pool: Pool, gpus: float) -> Layout:
    checkpoint, flags = entry.checkpoint, entry.engine.args
    stored = 4 if checkpoint.format.weights == "fp32" else 2
    wide = flags.get("dtype") in ("float32", "float") or (pool.sm < BF16_SM and checkpoint.family in _NO_FP16)
    loaded = 4 if wide else 2
    weight_bytes = checkpoint.weight_bytes
    if checkpoint.format.method == "none":
        weight_bytes = weight_bytes * loaded // stored
    cache = str(flags.get("kv-cache-dtype", "auto"))
    fp8_cache = cache.startswith("fp8") or (cache == "auto" and checkpoint.format.fp8_cache and pool.sm >= BF16_SM)
    weight_bytes = int((entry.args.weights_gib or 0) * GIB) or weight_bytes
    return Layout(checkpoint, pool, gpus, entry.args.parallel, weight_bytes, 1 if fp8_cache else loaded)


def _layout(entry: _Entry, site: Site, context: int) -> Layout:
    pool, asked = site.pool, entry.args.gpus
    if pool.is_cpu:
        return _loaded(entry, pool, 0)
    most = 1 if pool.is_mig else max(site.sizes, default=_CARDS_IN_AN_ABSENT_HOST)
    counts: Sequence[float] = splits(entry.checkpoint, entry.args.parallel, most)
    if asked and asked > most:
        whole = "a replica takes one MIG slice" if pool.is_mig else f"no host has more than {most} of them"
        raise _Unfit(f"it asks for {asked:g} cards, but {whole}, and a replica never spans hosts. Lower `gpus`")
    if asked and asked >= 1 and asked not in counts:
        raise _Unfit(
            f"its attention heads do not divide over {asked:g} cards. "
            f"Set `gpus` to one of {', '.join(map(str, counts))}, or `parallel: pipeline`"
        )
    for gpus in [asked] if asked else counts:
        layout = _loaded(entry, pool, gpus)
        if layout.holds(context):
            return layout
    longest = layout.longest_context()
    fix = f"Set `context: {longest}` or less" if longest else "Use a smaller format"
    raise _Unfit(
        f"with a context of {context:,} it needs {layout.needed_bytes(context) / GIB:.1f} GiB on each of "
        f"{layout.gpus:g} card(s), and has {layout.usable_bytes / GIB:.1f}. "
        f"{fix}{', or raise `gpus`' if asked and asked < most else ''}"
    )


def _what_would_fit(model: str, entry: _Entry, context: int) -> list[str]:
    """Advice for a checkpoint that is too large for every host."""
    checkpoint = entry.checkpoint
    sites = [site for site in entry.sites if site.nodes and not site.pool.is_cpu and not site.pool.is_mig]
    widest = [_loaded(entry, s.pool, splits(checkpoint, entry.args.parallel, max(s.sizes))[-1]) for s in sites]
    if not widest or any(layout.holds(context) for layout in widest):
        return []
    notes = []
    needed = _loaded(entry, widest[0].pool, 1).needed_bytes(context)
    if needed <= sum(layout.usable_bytes * sum(site.sizes) for layout, site in zip(widest, sites, strict=True)):
        notes.append(
            f"{model}: {checkpoint.source} ({math.ceil(needed / GIB)} GiB) would fit only across hosts or unlike "
            "cards, and a replica stays on one kind of card in one host."
        )
    for name, weights, sm in _SMALLER_FORMATS:
        size = int(checkpoint.parameters * BITS[weights] / 8 * 1.05)
        for layout in widest:
            if layout.pool.sm >= sm and replace(layout, weight_bytes=size).holds(context):
                return [
                    *notes,
                    f"{model}: {name} checkpoint would fit on {layout.cards} of {layout.pool.name}.",
                ]
    return notes
