"""The SQLite store. Every trial is committed as it finishes. docs/formats.md has the tables."""

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from rlens_tvm.ir.decisions import Hints, Schedule
from rlens_tvm.ir.records import RunKey, StoredRun
from rlens_tvm.ir.result import Result
from rlens_tvm.ir.timing import Clock, Failure, Fault, Registers, Round, Tie, Timing, Trial
from rlens_tvm.support.errors import InputError, as_bad_input, quote, require_format

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"RLNS")
_FAULTS = sqlite3.DatabaseError, OSError
_DAMAGE = ValueError, TypeError, AttributeError  # from a row that we did not write
_TABLES = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        workload TEXT NOT NULL, target TEXT NOT NULL, cpu TEXT NOT NULL, device_key TEXT NOT NULL,
        threads INTEGER NOT NULL, llvm TEXT NOT NULL, templates TEXT NOT NULL,
        policy TEXT NOT NULL, seed INTEGER NOT NULL, options TEXT NOT NULL,
        UNIQUE (workload, target, cpu, device_key, threads, llvm, templates, policy, seed, options)
    )""",
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs,
        schedule TEXT NOT NULL, hints TEXT, policy TEXT NOT NULL, code_hash TEXT NOT NULL,
        status TEXT NOT NULL, reason TEXT, speedup REAL, clock TEXT, device TEXT, rounds TEXT,
        registers TEXT, wall_seconds REAL NOT NULL,
        created TEXT NOT NULL DEFAULT (datetime('now'))
    )""",
    "CREATE INDEX trials_by_run ON trials (run)",
    """CREATE TABLE results (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs, result TEXT NOT NULL,
        created TEXT NOT NULL DEFAULT (datetime('now'))
    )""",
)
# Stores of this format from before it was added lack it, until they are next written.
_NOTES = """CREATE TABLE IF NOT EXISTS notes (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, key TEXT NOT NULL, note TEXT NOT NULL,
    UNIQUE (kind, key)
)"""
_COLUMNS = {
    "trials": (
        *("schedule", "hints", "policy", "code_hash", "status", "reason", "speedup", "clock"),
        *("device", "rounds", "registers", "wall_seconds", "created"),
    ),
    "results": ("result", "created"),
}
# Hints that say anything are longer than this, and stay true.
_SUMMARY = {
    "rounds": "NULL",
    "hints": """CASE WHEN length(hints) > 60 THEN '{"allocator": "unread"}' ELSE hints END""",
}


class Store:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self._path, self._read_only = path, read_only
        self._as_bad_input = partial(as_bad_input, f"cannot use {quote(path)} as a store")
        with self._as_bad_input(*_FAULTS):
            if not read_only:
                path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and path.stat().st_size == 1:  # which SQLite takes for an empty one
                raise sqlite3.DatabaseError("file is not a database")
            # Even a reader must be able to undo what a killed writer left half done. SQLite itself
            # falls back to reading if the file is protected.
            uri = path.absolute().as_uri() + ("?mode=rw" if read_only else "")
            self._connection = sqlite3.connect(uri, timeout=60, isolation_level=None, uri=True)
        self._connection.row_factory = sqlite3.Row
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def run(self, key: RunKey) -> int:
        values = asdict(key)
        self._insert("runs", values, "OR IGNORE")
        where = " AND ".join(f"{column} = :{column}" for column in values)
        return int(self._query(f"SELECT id FROM runs WHERE {where}", values)[0]["id"])

    def add_trial(self, run: int, trial: Trial) -> None:
        row: dict[str, Any] = {
            "run": run,
            "schedule": str(trial.schedule),
            "hints": None if trial.hints is None else json.dumps(trial.hints.to_json()),
            "policy": trial.policy,
            "code_hash": trial.code_hash,
            "status": trial.status,
            "speedup": trial.speedup,
            "registers": trial.registers and json.dumps(trial.registers.to_json()),
            "wall_seconds": trial.wall_seconds,
        }
        match trial.outcome:
            case Timing(rounds, clock, device):
                row |= {"clock": clock.value, "rounds": json.dumps(rounds), "device": device}
            case Failure(_, reason):
                row["reason"] = reason
        self._insert("trials", row)

    def trials(self, run: int, *, samples: bool = True) -> list[Trial]:
        """Without `samples` they have neither those nor their hints, which are most of a store."""
        columns = {name: name for name in _COLUMNS["trials"]} | ({} if samples else _SUMMARY)
        names = ", ".join(f"{value} AS {name}" for name, value in columns.items())
        query = f"SELECT {names}, json_valid(rounds) AS intact FROM trials WHERE run = :run"
        rows = self._query(f"{query} ORDER BY id", {"run": run})
        with self._as_bad_input(*_DAMAGE):
            return [_read_trial(row, samples) for row in rows]

    def add_result(self, run: int, result: Result) -> None:
        self._insert("results", {"run": run, "result": json.dumps(asdict(result))})

    def last_result(self, run: int) -> Result | None:
        query = "SELECT result FROM results WHERE run = :run ORDER BY created DESC, id DESC"
        rows = self._query(query, {"run": run})
        with self._as_bad_input(*_DAMAGE):
            return Result(**json.loads(rows[0]["result"])) if rows else None

    def runs(self, *, samples: bool = True) -> list[StoredRun]:
        """All that it holds, the oldest run first."""
        keys = {row["id"]: _read_key(row) for row in self._query("SELECT * FROM runs ORDER BY id")}
        return [
            StoredRun(run, key, self.trials(run, samples=samples), self.last_result(run))
            for run, key in keys.items()
        ]

    def keys(self, workload: str | None, threads: int) -> dict[int, RunKey]:
        """Of the runs on that workload, or on any, the newest first."""
        query = "SELECT * FROM runs WHERE workload = ifnull(:workload, workload)"
        query += " AND threads = :threads"
        rows = self._query(f"{query} ORDER BY id DESC", {"workload": workload, "threads": threads})
        return {row["id"]: _read_key(row) for row in rows}

    def note(self, kind: str, key: object, note: Mapping[str, Any]) -> None:
        """What belongs to no one run, such as a score. It replaces any with the same key."""
        row = {"kind": kind, "key": json.dumps(key), "note": json.dumps(note)}
        self._insert("notes", row, "OR REPLACE")

    def notes(self, kind: str, key: object = None) -> list[dict[str, Any]]:
        """All of that kind, the oldest first, or the one with that key."""
        rows = self._notes(kind, json.dumps(key) if key else None)
        with self._as_bad_input(*_DAMAGE):
            return [json.loads(row["note"]) for row in rows]

    def _notes(self, kind: str | None = None, key: str | None = None) -> list[sqlite3.Row]:
        if not self._query("SELECT 1 FROM sqlite_master WHERE name = 'notes'"):
            return []
        query = "SELECT kind, key, note FROM notes WHERE kind = ifnull(:kind, kind)"
        query += " AND key = ifnull(:key, key) ORDER BY id"
        return self._query(query, {"kind": kind, "key": key})

    def merge(self, sources: Sequence["Store"]) -> Counter[str]:
        """Adds what it does not have yet, all or nothing. Returns the new rows, by table."""
        added = Counter({"trials": 0, "results": 0})
        with self._as_bad_input(*_FAULTS), self._connection:
            self._query("BEGIN IMMEDIATE")
            for source in sources:
                for note in source._notes():
                    self._insert("notes", dict(note), "OR IGNORE")
                for theirs in source._query("SELECT * FROM runs ORDER BY id"):
                    run = self.run(_read_key(theirs))
                    for table in added:
                        # Raw samples and the time of writing tell any two measurements apart.
                        had = {tuple(row.values()) for row in self._rows(table, run)}
                        for row in source._rows(table, theirs["id"]):
                            if tuple(row.values()) not in had:
                                self._insert(table, {**row, "run": run})
                                added[table] += 1
        return added

    def _rows(self, table: str, run: int) -> list[dict[str, Any]]:
        rows = self._query(f"SELECT * FROM {table} WHERE run = :run ORDER BY id", {"run": run})
        return [{name: row[name] for name in _COLUMNS[table]} for row in rows]

    def _prepare(self) -> None:
        self._query(f"PRAGMA query_only = {self._read_only}")
        # One transaction, because two tuners may meet the same empty file.
        self._query("BEGIN" if self._read_only else "BEGIN IMMEDIATE")
        owner, version = (
            self._query(f"PRAGMA {n}")[0][0] for n in ("application_id", "user_version")
        )
        if self._read_only and owner != _APPLICATION_ID:
            raise InputError(f"{quote(self._path)} is not a trial store")
        if not owner and not self._query("SELECT 1 FROM sqlite_master"):
            marks = f"PRAGMA application_id = {_APPLICATION_ID}", f"PRAGMA user_version = {FORMAT}"
            for statement in (*_TABLES, *marks):
                self._query(statement)
        elif owner != _APPLICATION_ID:
            raise InputError(
                f"{quote(self._path)} is another program's database; choose a new --db"
            )
        require_format(self._path, "store", version, FORMAT)
        if not self._read_only:
            self._query(_NOTES)
        self._query("COMMIT")

    def _insert(self, table: str, row: dict[str, Any], conflict: str = "") -> None:
        names, places = ", ".join(row), ", ".join(f":{column}" for column in row)
        self._query(f"INSERT {conflict} INTO {table} ({names}) VALUES ({places})", row)

    def _query(self, sql: str, values: dict[str, Any] | None = None) -> list[sqlite3.Row]:
        with self._as_bad_input(*_FAULTS):
            return self._connection.execute(sql, values or {}).fetchall()


def _read_key(row: sqlite3.Row) -> RunKey:
    return RunKey(**{column.name: row[column.name] for column in fields(RunKey)})


def _read_trial(row: sqlite3.Row, samples: bool) -> Trial:
    outcome: Timing | Tie | Failure
    if row["status"] == "timed" and not row["intact"]:
        raise ValueError("a trial's samples are damaged")
    if row["status"] == "timed" and samples:
        rounds = tuple(Round(*values) for values in json.loads(row["rounds"]))
        outcome = Timing(rounds, Clock(row["clock"]), row["device"])
    elif row["status"] in ("timed", "tie"):
        outcome = Tie(row["speedup"])
    else:
        outcome = Failure(Fault(row["status"]), row["reason"])
    return Trial(
        schedule=Schedule.from_canonical(row["schedule"]),
        hints=row["hints"] and Hints.from_json(json.loads(row["hints"])),
        outcome=outcome,
        registers=row["registers"] and Registers(**json.loads(row["registers"])),
        code_hash=row["code_hash"],
        policy=row["policy"],
        wall_seconds=row["wall_seconds"],
    )
