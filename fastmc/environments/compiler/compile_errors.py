"""Turns a Numba compilation error into a two-line TypeError: the location, and a hint."""

import linecache
import re
from pathlib import Path
from types import FunctionType

from ...kernels.user_functions import ALGORITHM_ROLES

_LOCATION = re.compile(r'File "([^"]+)", line (\d+)|(?:at|from) (\S+) \((\d+)\)')
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*m")
# These define wrappers that are compiled with the user's functions, and are never the cause.
_WRAPPER_DIRECTORIES = Path(__file__).parent, Path(__file__).parent.with_name("simulator")

HINT_PREFIX = "fastmc hint: "
"""Marks a hint within the message of a Numba error."""

_HINT_BY_PATTERN = {
    HINT_PREFIX + "(.*)": "{0}",
    r"setitem\(readonly|readonly array.*\biadd|read-only|immutable array|Cannot modify": (
        "This writes to an array that is read-only, as parameters, globals and episodes are; "
        "write to a .copy() of it"
    ),
    r"Untyped global name '(\w+)'": "{0} is not a number, a table of numbers or a plain function",
    r"Unknown attribute '(\w+)' of type rng": "rng has no {0} here; build it from other draws",
    r"Unknown attribute '(\w+)' of type Module\(<module '(?!settings)([\w.]+)": (
        "{1}.{0} cannot be compiled; write out what it does"
    ),
    r"module 'settings' has no attribute '__call__'": "Make this class a NamedTuple",
    r"Unknown attribute '(\w+)'": "It has no attribute '{0}' when compiled",
    r"[Cc]an(?:no|')t unify return": "Every return statement must return the same types",
    r"Cannot unify .* for '(\w+)": "{0} must have the same type on every path",
    r"IMPORT_NAME": "Move the import to the top of the file",
    r"STORE_GLOBAL|STORE_DEREF": "A global cannot change; keep it in the state",
    r"yield in a closure": "Write the generator as a list comprehension, in [ ]",
    r"list\(undefined\)": "Give an empty list a first item, or use a NumPy array",
    r"<function as_tuple|<class 'tuple'>": "Use a list, or write the parts out, as (x[0], x[1])",
    r"FORMAT_WITH_SPEC": "Leave the format, such as :.2f, out of the f-string",
    r"No implementation of function Function\(<(?:built-in )?function (?:as_|_)?(\w+)": (
        "When compiled, {0} does not take arguments of these types; write out what it does"
    ),
}
_DEFAULT_HINT = "Keep to numbers, tuples and NumPy arrays"


def _find_location(message: str, functions: list[FunctionType]) -> tuple[str, int]:
    """Return the innermost user (file, line) in `message`, or else that of the last function."""
    codes = [function.__code__ for function in functions]
    user_files = {
        path.name: code.co_filename
        for code in codes
        if (path := Path(code.co_filename)).parent not in _WRAPPER_DIRECTORIES
    }
    for match in _LOCATION.finditer(message):
        if (name := Path(match[1] or match[3]).name) in user_files:
            return user_files[name], int(match[2] or match[4])
    code = next((x for x in reversed(codes) if x.co_filename in user_files.values()), codes[0])
    return code.co_filename, code.co_firstlineno


def make_compile_error(role: str, file: str, line_number: int, hint: str) -> TypeError:
    """Return the error for `line_number` of `file`, in the function that has this `role`."""
    line = linecache.getline(file, line_number).strip()
    fallback = "" if role in ALGORITHM_ROLES else ", or give compiled=False to run any Python"
    return TypeError(
        f"cannot compile {role} at line {line_number} of {Path(file).name}: {line:.120}\n"
        f"{hint}{fallback}"
    )


def translate_numba_error(role: str, error: Exception, functions: list[FunctionType]) -> TypeError:
    """Return the error to raise in place of Numba's `error` in one of `functions`."""
    message = _ANSI_ESCAPE.sub("", str(error))
    matches = ((re.search(pattern, message), hint) for pattern, hint in _HINT_BY_PATTERN.items())
    hint = next((hint.format(*match.groups()) for match, hint in matches if match), _DEFAULT_HINT)
    return make_compile_error(role, *_find_location(message, functions), hint)


def make_recursion_error(role: str, function: FunctionType) -> TypeError:
    """Return the error for a recursive `function`. A compiled stack overflow kills the process."""
    code, hint = function.__code__, "This is recursion; write it as a loop"
    return make_compile_error(role, code.co_filename, code.co_firstlineno, hint)
