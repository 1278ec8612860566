"""Stores a function's answers, so that an interrupted evaluation resumes without repeating a query."""

import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

# An exclusive lock lets the write-ahead log work without shared memory, and so on network file systems.
SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS answers (digest BLOB, answer BLOB, is_used INTEGER);
    CREATE TABLE IF NOT EXISTS totals (id INTEGER PRIMARY KEY, query_count INTEGER);
"""
REPLAY_STATEMENT = """
    UPDATE answers SET is_used = 1
    WHERE rowid = (SELECT rowid FROM answers WHERE digest = ? AND NOT is_used ORDER BY rowid LIMIT 1)
    RETURNING answer
"""


class QueryJournal:
    """An SQLite file with the hash of each queried image, and the function's answer.

    An answer from an earlier run is replayed once. An image that a run queries twice therefore reaches the function
    twice, as verification and stochastic functions require.
    """

    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path)
        self._connection.executescript(SCHEMA)
        with self._connection:
            self._replayable_count = self._connection.execute("UPDATE answers SET is_used = 0").rowcount
            if self._replayable_count:
                self._connection.execute("CREATE INDEX IF NOT EXISTS answers_by_digest ON answers (digest)")

    def get_answers(self, images: Tensor, query_function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the answers (N, K) for `images`: the stored ones, and those of `query_function` for the others."""
        digests = [hashlib.sha256(image).digest()[:16] for image in images.detach().cpu().contiguous().numpy()]
        answers = [self._replay_answer(digest) for digest in digests]
        indices = [index for index, answer in enumerate(answers) if not answer]
        if indices:
            new_answers = query_function(images[indices]).detach().to("cpu", torch.float32).numpy()
            for index, answer in zip(indices, new_answers, strict=True):
                answers[index] = answer.tobytes()
            rows = [(digests[index], answers[index]) for index in indices]
            with self._connection:
                self._connection.executemany("INSERT INTO answers VALUES (?, ?, 1)", rows)
        return torch.frombuffer(bytearray().join(answers), dtype=torch.float32).view(len(images), -1)

    def clear_answers(self) -> None:
        """Delete the answers, once the work that they belong to has been stored."""
        with self._connection:
            self._connection.execute("DELETE FROM answers")
        self._replayable_count = 0

    def read_query_count(self) -> int:
        """Return the last value of `write_query_count`, or 0."""
        (query_count,) = self._connection.execute("SELECT total(query_count) FROM totals").fetchone()
        return int(query_count)

    def write_query_count(self, query_count: int) -> None:
        with self._connection:
            self._connection.execute("REPLACE INTO totals VALUES (0, ?)", (query_count,))

    def close(self) -> None:
        self._connection.close()

    def _replay_answer(self, digest: bytes) -> bytes:
        """Return an unused answer of an earlier run, or no bytes."""
        if not self._replayable_count:
            return b""
        rows = self._connection.execute(REPLAY_STATEMENT, (digest,)).fetchall()
        self._replayable_count -= len(rows)
        return b"".join(answer for (answer,) in rows)
