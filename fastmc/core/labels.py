"""Converts labels to and from text, for files and the command line, as Python literals."""

import ast
import json
import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress

from .space import normalize_label

MISSING_VALUE_TEXTS = {
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "None",
    "\\N",
}
"""The texts that other programs write for a missing value."""

_BOOLEANS = {"true": True, "false": False}
_LITERAL_CANDIDATE = re.compile(r"""[(\['"].*|-?\d[\d.e+-]*|true|false""", re.I | re.S)
_FORMULA_PREFIXES = "=+-@"
_NUMPY_SCALAR = re.compile(r"\b(?:np|numpy)\.(?:\w+\(([^()]*)\)|(True|False)_)")
_NUMPY_ARRAY = re.compile(
    r"(?:array|tensor)\((\[.*\])(?:, dtype=[\w.]+)?\)|(\[[-\d.\s]*\d[-\d.\s]*\])", re.S
)


def _normalize_text(text: str) -> str:
    """Return unquoted `text` in Unicode NFC, with NumPy's reprs rewritten as Python literals."""
    if text.startswith(("'", '"')):
        return text
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
    if text.endswith((")", "]", "_")):
        if array := _NUMPY_ARRAY.fullmatch(text):
            text = array[1] or f"[{', '.join(array[2][1:-1].split())}]"
        text = _NUMPY_SCALAR.sub(lambda match: match[1] or match[2] or match[0], text)
    return text


def parse_literal(text: str) -> Hashable:
    """Return the tuple or str that bracketed or quoted `text` denotes, or else the text."""
    if (text := _normalize_text(text)).startswith(("(", "[", "'", '"')):
        for parse in ast.literal_eval, json.loads:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                label = normalize_label(parse(text))
                hash(label)
                # Python drops the brackets of "(1.0)", which in a spreadsheet means -1.0.
                return label if isinstance(label, tuple) or text[0] in "'\"" else text
    return text


def parse_label(text: str) -> Hashable:
    """Return the label that `text` denotes.

    It is a number only in the form that Python or NumPy writes, so "007" and "1.10" stay strings.
    """
    text = _normalize_text(text.strip())
    if not _LITERAL_CANDIDATE.fullmatch(text):  # A fast path: a log may have millions of ids.
        return text
    if text[-1].isdigit():
        with suppress(ValueError, OverflowError):
            number = float(text) if "." in text or "e" in text else int(text)
            return number if repr(number) == text or f"{number:.18e}" == text else text
    return _BOOLEANS[text.lower()] if text.lower() in _BOOLEANS else parse_literal(text)


def format_label(label: object) -> str:
    """Return text that `parse_label` reads as `label`. A spreadsheet formula is quoted."""
    label = normalize_label(label)
    if not isinstance(label, str):
        return repr(label)
    is_safe_unquoted = (
        label.isprintable() and label[:1] not in _FORMULA_PREFIXES and parse_label(label) == label
    )
    return label if is_safe_unquoted and label not in MISSING_VALUE_TEXTS else repr(label)
