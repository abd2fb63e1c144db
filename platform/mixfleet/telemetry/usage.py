"""Requests, tokens and energy by day, key, model and pool, in SQLite."""

import sqlite3
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Literal, get_args

from mixfleet.errors import ConfigError
from mixfleet.telemetry.outbox import Batch, UsageKey

Column = Literal["day", "key", "model", "pool"]
COLUMNS: tuple[Column, ...] = get_args(Column)

FORMAT_VERSION = 1
EPOCH = date(1970, 1, 1)
_SCHEMA = f"""
BEGIN;
CREATE TABLE usage (
    day INTEGER, key TEXT, model TEXT, pool TEXT,
    requests INTEGER DEFAULT 0, failures INTEGER DEFAULT 0,
    input_tokens INTEGER DEFAULT 0, output_tokens INTEGER DEFAULT 0, joules REAL,
    PRIMARY KEY (day, key, model, pool)
);
CREATE TABLE idle (day INTEGER, pool TEXT, joules REAL, PRIMARY KEY (day, pool));
CREATE TABLE batches (sender TEXT PRIMARY KEY, number INTEGER);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ADD_COUNTS = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL) ON CONFLICT (day, key, model, pool) DO UPDATE SET
    requests = requests + excluded.requests, failures = failures + excluded.failures,
    input_tokens = input_tokens + excluded.input_tokens, output_tokens = output_tokens + excluded.output_tokens
"""
_ADD_ENERGY = """
INSERT INTO usage (day, key, model, pool, joules) VALUES (?, ?, ?, ?, ?)
ON CONFLICT (day, key, model, pool) DO UPDATE SET joules = coalesce(joules, 0) + excluded.joules
"""
_ADD_IDLE = "INSERT INTO idle VALUES (?, ?, ?) ON CONFLICT (day, pool) DO UPDATE SET joules = joules + excluded.joules"
_SUMS = ("requests", "failures", "input_tokens", "output_tokens", "joules")


class Usage:
    def __init__(self, path: Path) -> None:
        try:
            self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise ConfigError(f"{path} has format version {version}, from a later mixfleet. Upgrade.")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + _SCHEMA * (not version))
        except sqlite3.Error as error:
            raise ConfigError(f"{path} cannot be opened: {error}. Repair it, or move it away.") from None

    def add(self, sender: str, batch: Batch) -> bool:
        """False for a batch that has been counted before."""
        with self._db:
            last = self._db.execute("SELECT number FROM batches WHERE sender = ?", (sender,)).fetchone()
            if last and last[0] >= batch.number:
                return False
            self._db.execute("REPLACE INTO batches VALUES (?, ?)", (sender, batch.number))
            self._db.executemany(_ADD_COUNTS, [(*key, *counts) for key, counts in batch.usage.items()])
        return True

    def add_energy(self, used: Mapping[UsageKey, float], idle: Mapping[tuple[int, str], float]) -> None:
        with self._db:
            self._db.executemany(_ADD_ENERGY, [(*key, joules) for key, joules in used.items()])
            self._db.executemany(_ADD_IDLE, [(*key, joules) for key, joules in idle.items()])

    def report(self, by: Sequence[Column], since: date, until: date) -> dict[str, list[dict[str, Any]]]:
        days = ((since - EPOCH).days, (until - EPOCH).days)
        return {
            "usage": self._sum("usage", [c for c in COLUMNS if c in by], _SUMS, days),
            "idle": self._sum("idle", [c for c in ("day", "pool") if c in by], ("joules",), days),
        }

    def _sum(self, table: str, groups: list[str], sums: Sequence[str], days: tuple[int, int]) -> list[dict[str, Any]]:
        selected, grouped = ", ".join([*groups, *(f"sum({name})" for name in sums)]), ", ".join(groups) or "NULL"
        query = f"SELECT {selected} FROM {table} WHERE day BETWEEN ? AND ? GROUP BY {grouped} ORDER BY {grouped}"
        rows = [dict(zip([*groups, *sums], row, strict=True)) for row in self._db.execute(query, days)]
        return [row | {"day": str(EPOCH + timedelta(row["day"]))} if "day" in row else row for row in rows]
