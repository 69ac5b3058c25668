"""Opens table files. The file name selects the format and the compression."""

import codecs
import csv
import gzip
import zlib
from collections.abc import Callable, Collection, Iterator
from compression import zstd
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..core.labels import MISSING_VALUE_TEXTS
from . import database
from .column_roles import ColumnSchema
from .columns import RawTable
from .sections import MAX_TITLE_ROWS, find_header, split_sections
from .workbooks import read_workbook, select_sheet

_DELIMITERS = ",;\t| "
_MAX_PROBED_LENGTH = 10_000
_DECOMPRESSORS: frozendict[str, Callable[..., IO[Any]]] = frozendict(
    {".gz": gzip.open, ".zst": zstd.open}
)
_FORMAT_BY_SUFFIX = frozendict(
    dict.fromkeys([".json", ".jsonl", ".ndjson"], "JSON")
    | dict.fromkeys([".parquet", ".pq"], "Parquet")
    | dict.fromkeys([".xlsx", ".xlsm"], "Excel")
)
_DECODING_HINTS = frozendict(
    CSV=(
        "a file is read as CSV unless it is Parquet or is named .xlsx, .json or .jsonl, and only "
        ".gz and .zst are decompressed; if it is CSV, pass encoding= to match it"
    ),
    JSON="JSON must be UTF-8",
)


class Dialect(NamedTuple):
    """The text encoding, decimal mark and missing-value markers of a file."""

    encoding: str = "utf-8"
    decimal: str = "."
    missing_values: Collection[str] = frozenset(MISSING_VALUE_TEXTS)


def get_format(source: str | PathLike[str]) -> str:
    """Return "CSV", "JSON", "Excel" or "Parquet" for the file `source`."""
    path = Path(source).expanduser()
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":  # `Episodes.to_parquet` accepts any file name.
            return "Parquet"
    if path.suffix.lower() in _DECOMPRESSORS:
        path = path.with_suffix("")
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "CSV")


@contextmanager
def _open_stream(path: Path, mode: str, **options: str) -> Iterator[IO[Any]]:
    """Open `path`, and turn a decoding or decompression failure into a `ValueError`."""
    opener: Callable[..., IO[Any]] = _DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with opener(path, mode, **options) as file:
            yield file
    except UnicodeError as error:
        hint = _DECODING_HINTS[get_format(path)]
        raise ValueError(f"cannot decode {path}: {error}; {hint}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise ValueError(f"cannot decompress {path}: {error}") from error


def _get_codec(encoding: str) -> str:
    """Return the codec name for `encoding`. UTF-8 text may begin with a byte-order mark."""
    try:
        name = codecs.lookup(encoding).name
    except LookupError as error:
        raise ValueError(str(error)) from error
    return "utf-8-sig" if name == "utf-8" else name


def read_lines(path: Path, encoding: str = "utf-8", max_lines: int | None = None) -> list[str]:
    """Return the first `max_lines` decoded lines of `path`, which must not be empty."""
    with _open_stream(path, "rt", encoding=_get_codec(encoding), newline="") as file:
        lines = list(islice(file, max_lines))
    if not "".join(lines).strip():
        raise ValueError(f"{path} is empty")
    return lines


def _count_lines(path: Path) -> int:
    """Return the line count of `path`. Unlike DuckDB, this verifies a compressed stream's end."""
    line_count, last_chunk = 0, b""
    with _open_stream(path, "rb") as file:
        while chunk := file.read(1 << 20):
            line_count += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            last_chunk = chunk
    return line_count + (not last_chunk.endswith(b"\n"))


def read_tables(
    source: str | PathLike[str], schema: ColumnSchema, dialect: Dialect
) -> list[RawTable]:
    """Return the columns that `schema` selects, as one table for each occurrence of a header."""
    path = Path(source).expanduser().absolute()
    match get_format(path):
        case "Parquet":
            return [database.read_parquet(path, schema)]
        case "Excel":
            return split_sections(select_sheet(path, schema), schema, dialect.missing_values)
        case "JSON":
            # DuckDB reports a wrong encoding as a syntax error, and misses "[" after a BOM.
            with _open_stream(path, "rt", encoding="utf-8-sig") as file:
                if not (text := file.read(_MAX_PROBED_LENGTH).lstrip()):
                    raise ValueError(f"{path} is empty")
            if path.suffix.lower() in _DECOMPRESSORS:
                _count_lines(path)
            return [database.read_json(path, schema, is_array=text.startswith("["))]
    return _read_csv(path, schema, dialect)


def read_sheets(source: str | PathLike[str], dialect: Dialect) -> dict[str, list[list[str]]]:
    """Return the rows of text in each sheet of `source`. A CSV file has one sheet, named ""."""
    path = Path(source).expanduser().absolute()
    match get_format(path):
        case "Excel":
            return read_workbook(path)
        case "CSV":
            lines = read_lines(path, dialect.encoding, MAX_TITLE_ROWS)
            return {"": _read_rows_checked(path, dialect, _detect_delimiter(lines, dialect))}
        case other:
            raise ValueError(f"{path} is {other}; this table must be CSV or Excel")


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    """Split each of `lines` on its own, so that an unmatched quote affects only its line."""
    return [
        next(csv.reader([line[:_MAX_PROBED_LENGTH]], delimiter=delimiter), []) for line in lines
    ]


def _detect_delimiter(
    lines: list[str], dialect: Dialect, schema: ColumnSchema | None = None
) -> str:
    """Return the delimiter that yields a header for `schema`, or else the most frequent one."""

    def rank_delimiter(delimiter: str) -> tuple[int, float]:
        rows = _split_lines(lines, delimiter)
        count = sum(len(row) - 1 for row in rows if row)
        # Spaces and the decimal mark also occur inside cells, so any other delimiter wins.
        max_count = {" ": 0.25, dialect.decimal: 0.5}.get(delimiter, count)
        return find_header(rows, schema)[1] if schema else 0, min(count, max_count)

    return max(_DELIMITERS, key=rank_delimiter)


def _read_rows_checked(path: Path, dialect: Dialect, delimiter: str) -> list[list[str]]:
    """Return the non-empty rows of the CSV file `path`."""
    rows, first_line = [], 1
    with _open_stream(path, "rt", encoding=_get_codec(dialect.encoding), newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                # Two unmatched quotes would merge the rows between them into one cell.
                if reader.line_num > first_line and any(
                    "\n" in cell and cell.count(delimiter) >= len(row) - 1 > 0 for cell in row
                ):
                    raise ValueError(
                        f"{path}: the quoted field on line {first_line} spans lines "
                        f"{first_line}-{reader.line_num}; check for an unmatched quote"
                    )
                first_line = reader.line_num + 1
                if row:
                    rows.append(row)
        except csv.Error as error:
            hint = "; check for an unmatched quote" * (reader.line_num > first_line)
            raise ValueError(f"cannot parse line {first_line} of {path}: {error}{hint}") from error
    # NumPy writes "# " before a header, which is a separate cell if the delimiter is a space.
    return [row[1:] if delimiter == " " and row[0] == "#" else row for row in rows]


def _read_csv(path: Path, schema: ColumnSchema, dialect: Dialect) -> list[RawTable]:
    """Read a regular UTF-8 file with DuckDB, and any other row by row."""
    lines = read_lines(path, dialect.encoding, MAX_TITLE_ROWS)
    delimiter = _detect_delimiter(lines, dialect, schema)
    rows = _split_lines(lines, delimiter)
    if (
        _get_codec(dialect.encoding) == "utf-8-sig"
        and find_header(rows, schema)[0] == 0
        and len(set(rows[0])) == len(rows[0])
    ):
        missing_values = sorted(dialect.missing_values)
        table = database.read_csv(path, rows[0], delimiter, dialect.decimal, missing_values, schema)
        if table is not None and len(table.frame) + 1 == _count_lines(path):
            return [table]
    return split_sections(
        _read_rows_checked(path, dialect, delimiter), schema, dialect.missing_values
    )
