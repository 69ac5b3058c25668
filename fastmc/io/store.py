"""Stores the results of a sweep in one SQLite file. The manual's page on sweeps gives the format.

Each row of the table `cells` is one run of one configuration: its fields as JSON, its arrays as one
blob, and a checksum. A blob that is too large for SQLite continues in the table `pieces`.
"""

import hashlib
import json
import math
import sqlite3
import warnings
from collections.abc import Buffer, Iterator
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from ..core import checks
from ..core.results.base import Fields

FORMAT_VERSION = 2

_APPLICATION_ID = int.from_bytes(b"fsMC")
_LOCK_TIMEOUT_SECONDS = 60.0  # For another sweep to finish a write.
_MAX_BLOB_BYTES = 1 << 26  # SQLite rejects a value of more than 1e9 bytes.
_CREATE_FORMAT_1 = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE cells (key TEXT PRIMARY KEY, fields TEXT NOT NULL, arrays BLOB NOT NULL)",
)
_MIGRATE_TO_FORMAT_2 = (
    "ALTER TABLE cells ADD COLUMN labels TEXT NOT NULL DEFAULT 'null'",
    "ALTER TABLE cells ADD COLUMN checksum BLOB",
    "UPDATE cells SET checksum = checksum(key, fields, labels, arrays)",
    "ALTER TABLE settings ADD COLUMN checksum BLOB",
    "UPDATE settings SET checksum = checksum(name, value)",
    "CREATE TABLE pieces (key TEXT, number INTEGER, arrays BLOB, PRIMARY KEY (key, number))",
    "PRAGMA user_version = 2",
)
# Read as bytes, so that a damaged value cannot fail to decode before its checksum is compared.
_RUN_COLUMNS = ", ".join(
    f"CAST({name} AS BLOB)" for name in ("key", "fields", "labels", "arrays", "checksum")
)
_KEY_FILTER = "WHERE key IN (SELECT value FROM json_each(?))"


class StoredRun(NamedTuple):
    """The result of one run of one configuration."""

    fields: Fields
    labels: dict[str, object] | None  # The leading columns of its row. None if 0.1.0 stored it.


class _ArrayDescriptor(TypedDict):
    """What replaces an array in the JSON of the fields. `offset` is in bytes, into the blob."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


def _compute_checksum(*values: str | Buffer | None) -> bytes:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.encode() if isinstance(value, str) else value or b"")
    return digest.digest()[:16]


def _encode_fields(fields: Fields) -> tuple[str, memoryview]:
    """Return `fields` as JSON, and the blob that holds its arrays, each aligned to 8 bytes."""
    blob = bytearray()

    def append_array(array: np.ndarray) -> _ArrayDescriptor:
        descriptor = _ArrayDescriptor(dtype=array.dtype.str, shape=array.shape, offset=len(blob))
        blob.extend(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        blob.extend(bytes(-array.nbytes % 8))
        return descriptor

    return json.dumps(fields, default=append_array), memoryview(blob)


def _decode_fields(text: bytes, blob: bytes) -> Fields:
    """Invert `_encode_fields`. The arrays are read-only views of `blob`."""

    def read_array(dtype: str, shape: list[int], offset: int) -> np.ndarray:
        return np.frombuffer(blob, dtype, math.prod(shape), offset).reshape(shape)

    return {
        name: read_array(**value) if isinstance(value, dict) else value
        for name, value in json.loads(text).items()
    }


class Store:
    """An open store. Every write is one transaction, so a crash leaves only complete runs.

    With `copy`, an older format is migrated in memory, and the file at `path` is not modified.

    Attributes:
        damaged_count: the number of runs that `read_runs` has skipped for a wrong checksum.
    """

    def __init__(self, path: str | PathLike[str], copy: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self.damaged_count = 0
        if copy or self.path.is_file():
            with self.path.open("rb") as file:  # SQLite would overwrite a file of one byte.
                if file.read(16) not in (b"", b"SQLite format 3\0"):
                    raise self._make_file_type_error()
        with self._translate_errors():
            self._database = sqlite3.connect(
                self.path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None
            )
        try:
            self._check_and_migrate(copy)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the database connection."""
        self._database.close()

    def _make_file_type_error(self) -> ValueError:
        return ValueError(f"{self.path} is not a fastmc store; it was not modified")

    def _make_damage_error(self, cause: object) -> ValueError:
        return ValueError(
            f"the store {self.path} is damaged ({cause}); restore it, or use a new one"
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `ValueError` for a damaged file, and `OSError` for any other SQLite error."""
        try:
            yield
        except UnicodeDecodeError as error:
            raise self._make_damage_error("its schema is not valid UTF-8") from error
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
                raise self._make_damage_error(error) from error
            cause = {
                "SQLITE_BUSY": "another sweep or program has kept it locked",
                "SQLITE_IOERR_WRITE": "a write failed; is the disk full?",
            }.get(name, error)
            raise OSError(f"cannot use the store {self.path}: {cause}") from error

    @contextmanager
    def _begin_transaction(self, mode: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._translate_errors(), self._database:
            self._database.execute(f"BEGIN {mode}")
            yield self._database

    def _read_format_version(self) -> int:
        """Return the format version of the file, or 0 if it is empty."""
        application_id, version, page_count, page_size, table_count = self._database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version, pragma_page_count, pragma_page_size"
        ).fetchone()
        if (application_id, table_count) == (0, 0):
            return 0
        if application_id != _APPLICATION_ID:
            raise self._make_file_type_error()
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"{self.path} has format {version}, which needs a newer fastmc")
        if self.path.stat().st_size < page_count * page_size:  # SQLite would pad it with zeros.
            raise self._make_damage_error("the file is truncated")
        return int(version)

    def _check_and_migrate(self, copy: bool) -> None:
        """Validate the file, and bring it, or an in-memory `copy`, to `FORMAT_VERSION`."""
        with self._begin_transaction("DEFERRED"):
            version = self._read_format_version()
        if copy or version == 1:
            with self._translate_errors():
                report = self._database.execute("PRAGMA integrity_check(1)").fetchone()[0]
                if report != "ok":
                    raise self._make_damage_error(" ".join(report.split()))
        if version == FORMAT_VERSION:
            return
        if copy:
            with self._translate_errors(), closing(self._database) as file_database:
                self._database = sqlite3.connect(":memory:", isolation_level=None)
                file_database.backup(self._database)
        self._database.create_function("checksum", -1, _compute_checksum)
        with self._begin_transaction() as database:
            version = self._read_format_version()  # Another sweep may have migrated it meanwhile.
            for statements in (_CREATE_FORMAT_1, _MIGRATE_TO_FORMAT_2)[version:]:
                for statement in statements:
                    database.execute(statement)

    def read_seed(self) -> int | None:
        """Return the seed of the last sweep that used this store, or None."""
        query = "SELECT CAST(name AS BLOB), CAST(value AS BLOB), checksum FROM settings"
        with self._translate_errors():
            for name, value, checksum in self._database.execute(query).fetchall():
                if checksum != _compute_checksum(name, value):
                    raise self._make_damage_error(
                        "its seed does not match its checksum; pass seed= to replace it"
                    )
                return int(value)
        return None

    def resolve_seed(self, seed: int | None) -> int:
        """Store and return `seed`, or else the stored seed, or else a random one."""
        with self._begin_transaction() as database:
            seed = checks.resolve_seed(self.read_seed() if seed is None else seed)
            row = "seed", str(seed), _compute_checksum("seed", str(seed))
            if not database.execute(
                "SELECT 1 FROM settings WHERE (name, value, checksum) = (?, ?, ?)", row
            ).fetchone():
                database.execute("DELETE FROM settings")
                database.execute("INSERT INTO settings VALUES (?, ?, ?)", row)
        return seed

    def read_runs(self, keys: list[str] | None = None) -> dict[str, StoredRun]:
        """Return the intact runs among `keys`, or all of them. Others add to `damaged_count`."""
        clause = "ORDER BY rowid" if keys is None else _KEY_FILTER
        piece_query = (
            "SELECT CAST(arrays AS BLOB) FROM pieces WHERE key = CAST(? AS TEXT) ORDER BY number"
        )
        runs = {}
        with self._begin_transaction("DEFERRED") as database:
            rows = database.execute(
                f"SELECT {_RUN_COLUMNS} FROM cells {clause}",
                [] if keys is None else [json.dumps(keys)],
            )
            for key, text, labels, blob, checksum in rows:
                if len(blob or b"") == _MAX_BLOB_BYTES:
                    pieces = (piece or b"" for (piece,) in database.execute(piece_query, [key]))
                    blob = b"".join([blob, *pieces])
                if checksum == _compute_checksum(key, text, labels, blob):
                    runs[key.decode()] = StoredRun(_decode_fields(text, blob), json.loads(labels))
                else:
                    self.damaged_count += 1
        return runs

    def write_runs(self, runs: dict[str, StoredRun], expect_existing: bool = False) -> None:
        """Insert or replace `runs` by key. Warn of a replacement, unless `expect_existing`."""
        with self._begin_transaction() as database:
            keys = [json.dumps(list(runs))]
            database.execute(f"DELETE FROM pieces {_KEY_FILTER}", keys)
            replaced_count = database.execute(f"DELETE FROM cells {_KEY_FILTER}", keys).rowcount
            for key, run in runs.items():
                text, blob = _encode_fields(run.fields)
                labels = json.dumps(run.labels)
                checksum = _compute_checksum(key, text, labels, blob)
                row = key, text, blob[:_MAX_BLOB_BYTES], labels, checksum
                database.execute("INSERT INTO cells VALUES (?, ?, ?, ?, ?)", row)
                for offset in range(_MAX_BLOB_BYTES, len(blob), _MAX_BLOB_BYTES):
                    piece = key, offset // _MAX_BLOB_BYTES, blob[offset : offset + _MAX_BLOB_BYTES]
                    database.execute("INSERT INTO pieces VALUES (?, ?, ?)", piece)
        if replaced_count and not expect_existing:
            warnings.warn(
                f"another sweep is writing to {self.path}: no result is lost, "
                "but some configurations run twice",
                stacklevel=1,
            )
