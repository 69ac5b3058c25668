"""Reads and writes large CSV, JSON and Parquet files with DuckDB.

Queries refer to columns by position, so none of the user's text becomes SQL.
"""

import glob
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
lazy from duckdb import DuckDBPyConnection, DuckDBPyRelation

from ..core import checks
from ..core.atomic_files import write_atomically
from .column_roles import ColumnSchema
from .columns import RawTable

# Where a DuckDB error message goes on to suggest options that users cannot set.
_ERROR_DETAILS = re.compile("Possible|The search space|  file =|Try ")
_SAMPLED_ROW_COUNT = 2048
_UNLIMITED_SAMPLE_SIZE = 2**40
_NUMPY_TYPES = {"boolean", "double", "float", "tinyint", "smallint", "integer", "bigint"}
_NUMPY_TYPES |= {"utinyint", "usmallint", "uinteger"}
_TIME_TYPES = {"date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"}
# The first test is faster, and nearly always true.
_IS_NOT_BLANK_SQL = "text >= '!' OR trim(text) <> ''"
# Printable ASCII that begins with a letter, and that `parse_label` would return unchanged.
_IS_CANONICAL_SQL = (
    "regexp_full_match(text, '[A-Za-z]([ -''*-~]*[!-''*-~])?') "
    "AND NOT regexp_matches(text, '^(true|false)$|^n(um)?py?\\.', 'i')"
)


@contextmanager
def _connect(operation: str) -> Iterator[DuckDBPyConnection]:
    """Open an in-memory database. Its errors become built-in ones that name `operation`."""
    duckdb = checks.import_optional("duckdb", "logs")
    try:
        with duckdb.connect(
            config={"autoinstall_known_extensions": False, "temp_directory": ""}
        ) as connection:
            with suppress(duckdb.InvalidInputException):  # A notebook with no widgets has no bar.
                connection.execute("SET enable_progress_bar = false")
            yield connection
    except duckdb.Error as error:
        cause = " ".join(_ERROR_DETAILS.split(str(error))[0].split())
        error_type = OSError if isinstance(error, duckdb.IOException) else ValueError
        raise error_type(f"cannot {operation}: {cause}") from error


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str], parquet: bool) -> None:
    """Write `frame` to `path` atomically, as Parquet if `parquet` and otherwise as CSV."""
    with _connect(f"write {path}") as connection, write_atomically(path) as temporary_path:
        relation = connection.from_df(frame)
        write = relation.write_parquet if parquet else relation.write_csv
        write(str(temporary_path), use_tmp_file=False)


def _wrap_array(array: np.ndarray) -> pd.Series:
    """Return `array` as a Series. A copy, or pandas' string type, would double the read time."""
    if np.ma.is_masked(array):
        missing = np.array(None, array.dtype if array.dtype.kind in "fM" else object)  # NaN or NaT.
        array = np.where(np.ma.getmask(array), missing, array)
    return pd.Series(np.asarray(array), dtype=array.dtype, copy=False)


def _cast_integer(column: str) -> str:
    """Return SQL for the integer whose canonical decimal form is in `column`, or else NULL."""
    cast = f"TRY_CAST({column} AS BIGINT)"
    return f"CASE WHEN {cast}::VARCHAR = {column} THEN {cast} END"


def _cast_timestamp(column: str) -> str:
    """Return SQL for the ISO time with no UTC offset in `column`, or else NULL."""
    pattern = r"\d{4}-\d\d-\d\d([ T]\d\d:[\d:]+(\.\d{1,6})?)?"
    cast = f"TRY_CAST({column} AS TIMESTAMP)"
    return f"CASE WHEN regexp_full_match({column}, '{pattern}') THEN {cast} END"


def _fetch_expressions(
    scratch: DuckDBPyConnection | None,
    relation: DuckDBPyRelation,
    expressions: dict[int, str],
    names: list[str],
    casts: dict[int, str],
) -> RawTable | None:
    """Fetch the SQL `expressions` of `relation`, by column index, with text dictionary-encoded.

    `casts` override some of `expressions`. Return None if one of them gives NULL.
    """
    selected = relation.select(
        ", ".join(f"{sql} AS c{index}" for index, sql in (expressions | casts).items())
    )
    types = zip(expressions, selected.types, strict=True)
    text_columns = [index for index, sql_type in types if sql_type.id == "varchar"]
    if text_columns and scratch:
        scratch.execute("DROP TABLE IF EXISTS selected")
        selected.create("selected")
        selected = scratch.table("selected")
    projection = ", ".join(
        f"hash(c{index}) AS c{index}" if index in text_columns else f"c{index}"
        for index in expressions
    )
    arrays = dict(zip(expressions, _fetch_arrays(selected, projection), strict=True))
    if any(np.ma.is_masked(arrays[index]) for index in casts):
        return None
    dictionaries: dict[Hashable, np.ndarray] = {}
    canonical_columns = set()
    for index in text_columns:
        distinct = selected.select(f"c{index} AS text").filter(_IS_NOT_BLANK_SQL).distinct()
        hashes, texts, is_canonical = _fetch_arrays(
            distinct.order("text"), f"hash(text), text, {_IS_CANONICAL_SQL}"
        )
        if not (hash_index := pd.Index(hashes)).is_unique:  # A collision: one in 2**64 pairs.
            (arrays[index],) = _fetch_arrays(selected, f"c{index}")
            continue
        arrays[index] = hash_index.get_indexer(arrays[index])
        dictionaries[names[index]] = np.asarray(texts)
        if is_canonical.all():
            canonical_columns.add(names[index])
    frame = pd.concat([_wrap_array(array) for array in arrays.values()], axis=1)
    frame.columns = pd.Index([names[index] for index in expressions])
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return RawTable(frame, dictionaries, frozenset(canonical_columns))


def _fetch_arrays(relation: DuckDBPyRelation, projection: str) -> list[np.ndarray]:
    """Return one array for each column of the SQL `projection`, masked where it is NULL."""
    return [np.asanyarray(array) for array in relation.select(projection).fetchnumpy().values()]


def _fetch_table(
    relation: DuckDBPyRelation,
    names: list[str],
    schema: ColumnSchema,
    scratch: DuckDBPyConnection | None = None,
) -> RawTable:
    """Fetch the columns that `schema` selects among `names`. No conversion changes a label.

    Text is scanned twice. A file that is slow to parse is first copied to the `scratch` connection.
    """
    schema.check_unused_columns(names)
    first_rows = []
    if len(schema.select_columns(names)) < len(names):
        first_rows = relation.select("COLUMNS(*)::VARCHAR").limit(1).fetchall()
    roles = schema.assign_roles(names)
    expressions, casts = {}, []
    for index in schema.select_columns(names, *first_rows):
        sql_type, column = relation.types[index], f"#{index + 1}"
        may_be_time = not schema.reads_all_columns and not any(
            index in indices for role, indices in roles.items() if role != "step"
        )
        if sql_type.id in _NUMPY_TYPES or (may_be_time and sql_type.id in _TIME_TYPES):
            expressions[index] = column
            continue
        if str(sql_type) == "JSON":
            column = f"({column} ->> '$')"
        elif sql_type.id in ("list", "array", "struct", "map"):
            column = f"to_json({column})::VARCHAR"
        else:
            column += "::VARCHAR"
        expressions[index] = column
        casts += [(index, _cast_integer(column))] + [(index, _cast_timestamp(column))] * may_be_time
    # Integers and times are much faster to fetch than text. The first rows suggest which are.
    tests = ", ".join(f"bool_and({sql} IS NOT NULL)" for _, sql in casts) or "count(*)"
    is_castable = relation.limit(_SAMPLED_ROW_COUNT).aggregate(tests).fetchall()[0]
    fetch = partial(_fetch_expressions, scratch, relation, expressions, names)
    table = fetch(dict(compress(casts, is_castable))) or fetch({})
    assert table is not None
    return table


def read_parquet(path: Path, schema: ColumnSchema) -> RawTable:
    """Return the columns of the Parquet file `path` that `schema` selects."""
    with _connect(f"read {path}") as connection:
        relation = connection.read_parquet(glob.escape(str(path)), hive_partitioning=False)
        return _fetch_table(relation, relation.columns, schema)


def read_json(path: Path, schema: ColumnSchema, is_array: bool) -> RawTable:
    """Return the columns of the JSON records in `path`, which are in one array if `is_array`."""
    with _connect(f"read {path}") as connection:
        relation = connection.read_json(
            glob.escape(str(path)),
            format="array" if is_array else "auto",
            sample_size=_UNLIMITED_SAMPLE_SIZE,
            maximum_object_size=min(max(path.stat().st_size + 1, 1 << 24), 1 << 30)
            if path.suffix == ".json"
            else None,
            hive_partitioning=False,
            maximum_depth=1,
            map_inference_threshold=-1,
            field_appearance_threshold=0.0,
        )
        return _fetch_table(relation, relation.columns, schema, connection)


def read_csv(
    path: Path,
    header: list[str],
    delimiter: str,
    decimal: str,
    missing_values: list[str],
    schema: ColumnSchema,
) -> RawTable | None:
    """Return the columns of the UTF-8 CSV file `path`, or None if some line is irregular."""
    numeric_columns = schema.find_numeric_columns(header)
    types = {
        f"c{index}": "DOUBLE" if index in numeric_columns else "VARCHAR"
        for index in range(len(header))
    }
    duckdb = checks.import_optional("duckdb", "logs")
    with _connect(f"read {path}") as connection, suppress(duckdb.Error):
        relation = connection.read_csv(
            glob.escape(str(path)),
            header=True,
            auto_detect=False,
            columns=types,
            na_values=["", *missing_values],
            hive_partitioning=False,
            sep=delimiter,
            quotechar='"',
            escapechar='"',
            comment="",
            decimal=decimal,
        )
        return _fetch_table(relation, list(header), schema, connection)
    return None
