"""Traffic traces: Azure's CSV and Mooncake's JSONL."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mixfleet.engines.simulated.batcher import BLOCK_TOKENS
from mixfleet.errors import ConfigError

MOST_REQUESTS = 5_000_000
MOST_FILE_BYTES = 512 << 20
_AZURE = ("timestamp", "contexttokens", "generatedtokens")


@dataclass(frozen=True, slots=True)
class Arrival:
    at: float
    prompt: int
    output: int
    blocks: Sequence[int] = ()
    """Prompts with an equal block are equal up to its end."""
    model: str | None = None
    flex: bool = False


def read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise ConfigError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB. Use a part of it.")
        return path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_trace(path: Path) -> list[Arrival]:
    """In order of time, starting at 0."""
    lines = read_lines(path)
    is_json = next((line.strip() for line in lines if line.strip()), "").startswith("{")
    arrivals = sorted(_mooncake(lines, path) if is_json else _azure(lines, path), key=lambda a: a.at)
    if not arrivals:
        raise ConfigError(f"{path} holds no requests.")
    return [replace(arrival, at=arrival.at - arrivals[0].at) for arrival in arrivals]


def _count(value: Any) -> int:
    number = float(value)
    if not number.is_integer() or not 0 <= number < 1 << 31:
        raise ValueError(f"{value!r} is not a count of tokens")
    return max(1, int(number))


def _mooncake(lines: Iterable[str], path: Path) -> Iterator[Arrival]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            prompt, output = _count(row["input_length"]), _count(row["output_length"])
            blocks = tuple(map(int, row.get("hash_ids") or ()))[: prompt // BLOCK_TOKENS]
            yield Arrival(
                _count(round(float(row["timestamp"]) + 1)) / 1000,
                prompt,
                output,
                blocks,
                row.get("model"),
                row.get("service_tier") == "flex",
            )
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ConfigError(f"{path}, line {number}: {reason}. Correct or remove that line.") from None


def _azure(lines: list[str], path: Path) -> Iterator[Arrival]:
    start = next((n for n, line in enumerate(lines[:20]) if all(c in _plain(line) for c in _AZURE)), None)
    if start is None:
        raise ConfigError(
            f"{path} is neither Mooncake JSONL nor a CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens."
        )
    rows = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count), skipinitialspace=True)
    columns = [_plain(name) for name in next(rows)]
    for row in rows:
        if not "".join(row).strip() or row[0].startswith("#"):
            continue
        cells = dict(zip(columns, map(str.strip, row), strict=False))
        try:
            when, prompt, output = (cells[column] for column in _AZURE)
            moment = datetime.fromisoformat(when)
            at = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
            yield Arrival(at, _count(prompt), _count(output), model=cells.get("model") or None)
        except (ValueError, KeyError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ConfigError(
                f"{path}, line {start + rows.line_num}: {reason}. A row reads `2023-11-16 18:15:46.68,374,44`."
            ) from None


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def rate_of(arrivals: Sequence[Arrival]) -> float:
    return len(arrivals) / max(arrivals[-1].at - arrivals[0].at, 1e-3)


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """The same requests and the same bursts, with time rescaled."""
    factor = rate_of(arrivals) / rate
    return [replace(arrival, at=(arrival.at - arrivals[0].at) * factor) for arrival in arrivals]


def repeated(arrivals: Sequence[Arrival], count: int) -> list[Arrival]:
    """Cut or loop a trace to `count` requests. A later round shares no prefix with an earlier one."""
    period = len(arrivals) / rate_of(arrivals)
    looped = []
    for index in range(count):
        round, position = divmod(index, len(arrivals))
        arrival = arrivals[position]
        blocks = [hash((round, block)) for block in arrival.blocks] if round else arrival.blocks
        looped.append(replace(arrival, at=arrival.at + round * period, blocks=blocks))
    return looped
