"""Run the benchmarks, and rewrite their tables in docs/benchmarks.md.

``python -m benchmarks best errors`` runs only those files. Options go to pytest, as in
``python -m benchmarks -k reference``, and then the tables are only printed.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
VECTORS = {"avx512f": " with AVX-512", "avx2": " with only AVX2"}
HEAD = """# Benchmarks

`python -m benchmarks` generates this page. [Performance](performance.md) gives the method. A speed
ratio above 1 means that fastmc is ahead. The first table is on one thread.
"""


def render_tables(report: dict[str, Any]) -> dict[str, str]:
    """By its title, a table for each file of benchmarks, with a row for each one."""
    machine = report["machine_info"]
    cpu, libraries = machine["cpu"], ", ".join(f"{x} {version(x)}" for x in ("fastmc", "numba"))
    vectors = next((text for flag, text in VECTORS.items() if flag in cpu.get("flags", ())), "")
    note = f"On {cpu['count']} cores of an {cpu['brand_raw']}{vectors}; {libraries}.\n"
    tables = {}
    for title, group in groupby(report["benchmarks"], lambda entry: entry["group"]):
        rows = [entry["extra_info"] for entry in group]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        columns = [name for name in columns if any(row.get(name) for row in rows)]
        columns.sort(key="Target".__eq__)
        lines = ["", note, f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [f"| {' | '.join(row.get(name, '') for name in columns)} |" for row in rows]
        tables[title] = "\n".join(lines) + "\n"
    return tables


def render_page(tables: dict[str, str]) -> str:
    return HEAD + "".join(f"\n## {title}\n{table}" for title, table in tables.items())


def main(arguments: list[str]) -> int:
    has_options = any(x.startswith("-") for x in arguments)
    files = [] if has_options else [str(HERE / f"bench_{name}.py") for name in arguments]
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        options = ["-q", "-o", "python_files=bench_*.py", "--benchmark-quiet"]
        options += [f"--benchmark-json={report}", *(arguments if has_options else [])]
        status = pytest.main([*(files or [str(HERE)]), *options])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return status
        measured = render_tables(json.loads(report.read_text("utf-8")))
    print(render_page(measured))
    if not has_options and not status:
        sections = PAGE.read_text("utf-8").split("\n## ")[1:]
        earlier = dict(section.split("\n", 1) for section in sections)
        PAGE.write_text(render_page(earlier | measured), "utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
