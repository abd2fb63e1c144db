"""`mixfleet trace`."""

import re
import time
from datetime import datetime
from typing import Annotated, Any

import typer

from mixfleet.cli.live import ask
from mixfleet.cli.output import DEFAULT_URL, AsJson, Url, print_json, print_table, say
from mixfleet.errors import ConfigError, MixfleetError

_WIDTH = 40
_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def trace(
    id: Annotated[str, typer.Argument(help="A trace id, or its start. With none, list the recent ones.")] = "",
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    key: Annotated[str | None, typer.Option(help="Only those of the key with this name.")] = None,
    since: Annotated[str | None, typer.Option(help="As in 90s, 10m or 2h, or an ISO time.")] = None,
    slow: Annotated[bool, typer.Option("--slow", help="Only those past their limits, or unusually slow.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed or were refused.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=5000)] = 20,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Draw one request's stages as a waterfall, or find a request."""
    query = {"id": id.strip(), "model": model, "key": key, "slow": slow, "failed": failed, "limit": limit}
    found = ask(url, "/traces", params=query | {"within_s": seconds_since(since) if since else None})["traces"]
    if id and not found:
        raise MixfleetError(f"No kept trace has the id {id}. Ordinary ones give way to newer ones.")
    if as_json:
        print_json({"traces": found})
    elif id:
        for each in reversed(found):
            _draw(each)
    else:
        print_table(
            ("id", "time", "what", "key", "pool", "result", "ms", "tokens in, out"),
            (
                (
                    *(t["id"], f"{datetime.fromtimestamp(t['at']):%H:%M:%S}", t["name"], t["key"], t["pool"]),
                    *(_result(t), f"{1000 * t['seconds']:,.0f}", f"{t['input_tokens']}, {t['output_tokens']}"),
                )
                for t in found
            ),
        )


def seconds_since(text: str) -> float:
    if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.strip().lower()):
        return float(span[1]) * _UNIT_S[span[2]]
    try:
        return max(0, time.time() - datetime.fromisoformat(text).timestamp())
    except ValueError:
        raise ConfigError(f"--since: `{text}` is neither a span, as in 10m, nor an ISO time.") from None


def _result(found: dict[str, Any]) -> str:
    cause = found["attributes"].get("error.type")
    return str(found["result"]) + (f" ({cause})" if cause and cause != found["result"] else "")


def _draw(found: dict[str, Any]) -> None:
    total = max(found["seconds"], 1e-9)
    facts = [_result(found), f"{1000 * total:,.1f} ms"]
    facts += [f"{found['format']} on {found['pool']}"] if found["pool"] else []
    facts += [f"{found['input_tokens']} tokens in, {found['output_tokens']} out"] if found["input_tokens"] else []
    facts += [f"{found['joules']:.1f} J"] if found["joules"] is not None else []
    facts += ["simulated"] if found["attributes"].get("mixfleet.simulated") else []
    say(f"{found['name']}  {found['id']}\n{', '.join(facts)}", "bold")
    for stage in found["stages"]:
        start = min(_WIDTH - 1, round(_WIDTH * stage["start_s"] / total))
        bar = (
            " " * start + "█" * round(_WIDTH * stage["seconds"] / total)
            if stage["seconds"] > total / _WIDTH
            else " " * start + "▏"
        )
        more = stage["attributes"]
        note = f"{more['mixfleet.replica']}: " if "mixfleet.replica" in more else ""
        note += more.get("mixfleet.route.reason") or more.get("mixfleet.cause") or ""
        say(f"  {stage['name']:<13}{1000 * stage['seconds']:>10,.1f} ms  {bar[:_WIDTH]:<{_WIDTH}}  {note}".rstrip())
