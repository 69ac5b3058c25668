"""Compiled code gives Python's value or error, or is rejected, with no differential check."""

import heapq
import math
import random
import warnings
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from numba import typeof

from fastmc.environments.compiler.classes import describe_value
from fastmc.environments.compiler.compiler import compile_with_nrt_fallback
from fastmc.environments.compiler.constants import convert_parameters
from fastmc.kernels.compiler.linking import make_executable
from fastmc.kernels.random.rng import Rng

INT64 = range(-(2**63), 2**63)
MAGNITUDES = 0, 1, 2, 3, 7, 62, 63, 64, 65, 2**31, 3037000499, 3037000500, 2**32, 2**62, 2**63 - 1
INTEGERS = sorted({sign * x for x in MAGNITUDES for sign in (1, -1)} | {-(2**63)})
POSITIVE_FLOATS = 0.0, 1e-300, 0.5, 1.0, 2.0, 2.5, 711.0, 2.0**63 - 1024, 2.0**63, 4e19, 1e300
FLOATS = [math.nan, *(sign * x for x in (*POSITIVE_FLOATS, math.inf) for sign in (1, -1))]

RANKS, GRID, RAGGED, CODES = [1, 2, 3], [[1, 2], [3, 4]], [[1], [2, 3]], {8, 1, 16}
SETTINGS, TABLES, SPAN = SimpleNamespace(ranks=[1, 2]), {"list": [1], "array": np.ones(1)}, range(3)
COUNTS = np.array([0, 1, 2])
BYTES, WORDS = np.array([0, 1, 100, 200], np.uint8), np.array([0, 1, 2**30, -(2**31)], np.int32)
HASHES, PRICES = np.array([2**64 - 1, 3], np.uint64), np.array([2.675, 0.285, 1.005])


@dataclass
class Deck:
    ranks: list
    suits: int


def compile_function(function, *examples):
    """Return `function` compiled for arguments like `examples`."""

    def build(attempt):
        lowered = attempt.lower("step", function, tuple(map(typeof, convert_parameters(examples))))
        attempt.infer("step", lowered, list(map(describe_value, examples)))
        return lowered

    return make_executable(compile_with_nrt_fallback(build))


def define_function(source):
    namespace = globals() | {"__name__": "user"}
    exec(source, namespace)
    return namespace["function"]


def make_dispatcher(expressions):
    """Return ``function(index, a, b)``, so that all the `expressions` compile at once."""
    branches = (f" if index == {k}: return {x}\n" for k, x in enumerate(expressions[:-1]))
    return define_function(
        f"def function(index, a, b):\n{''.join(branches)} return {expressions[-1]}"
    )


def get_outcome(function, *arguments):
    """Return the call's result or the class of its exception. NumPy's warning is an overflow."""
    try:
        with warnings.catch_warnings(action="error"):
            return function(*arguments)
    except RuntimeWarning:
        return OverflowError
    except Exception as error:
        return type(error)


def find_mismatches(expressions, pairs, get_exception=lambda expression, a, b: None):
    """Return a case for each expression of (a, b) that differs from Python beyond rounding.

    `get_exception` may return an exception that is expected in place of Python's outcome.
    """
    function = make_dispatcher(expressions)
    compiled = compile_function(function, 0, *pairs[0])
    mismatches = {}
    for (index, expression), (a, b) in product(enumerate(expressions), pairs):
        expected = get_exception(expression, a, b) or get_outcome(function, index, a, b)
        if type(expected) is int and expected not in INT64:
            expected = OverflowError
        expected = ValueError if isinstance(expected, complex) else expected
        actual = get_outcome(compiled, index, a, b)
        if isinstance(expected, float) and isinstance(actual, float):
            expected = pytest.approx(expected, rel=1e-12, abs=1e-300, nan_ok=True)
        if actual != expected:
            mismatches[expression] = a, b, expected, actual
    return mismatches


def draw_integer_pairs(count):
    """Return pairs of every bit length, and pairs whose product is close to 2**63."""
    rng = random.Random(0)
    values = [rng.choice((1, -1)) * rng.getrandbits(rng.randint(1, 63)) for _ in range(2 * count)]
    pairs = list(zip(values[:count], values[count:], strict=True))
    boundary_pairs = [
        (a, sign * (2**63 // a + shift))
        for a, _ in pairs
        if abs(a) > 1
        for sign, shift in ((1, 0), (-1, 1))
    ]
    return pairs + boundary_pairs + [(a, rng.randrange(66)) for a, _ in pairs]


def test_integer_operators_match_python():
    expressions = [
        *(f"a {operator} b" for operator in ("+", "-", "*", "//", "%", "**", "<<", ">>", "&", "^")),
        "-a", "abs(a)", "~a", "a + 1", "a - 1", "a * 3", "-2 * a", "a ** 2", "a ** 3", "2 ** b",
        "1 << b", "pow(a, b)", "divmod(a, b)[0]", "sum((a, b))", "sum([a], b)", "math.gcd(a, b)",
        "round(a)", "math.floor(a)", "int(a)", "a * (b > 0)", "(a > 0) + (b > 0)",
        "(a > 0) - (a < 0)", "max(map(abs, (a, b)))", "max(map(lambda x: x + x, (a, b)))",
    ]  # fmt: skip

    def get_exception(expression, a, b):
        is_power = expression in ("a ** b", "pow(a, b)", "2 ** b")
        base = {"2 ** b": 2, "1 << b": 1}.get(expression, a)
        if is_power and b < 0:
            return ValueError  # Python's result is a float, which the type cannot hold.
        if b > 99 and ((is_power and abs(base) > 1) or ("<<" in expression and base)):
            return OverflowError  # Python would run out of memory.
        doubled = expression.startswith("max(map(lambda") and 2 * min(a, b) not in INT64
        if doubled or (expression.startswith("math.gcd") and INT64.start in (a, b)):
            return OverflowError  # An intermediate result overflows.
        return None

    pairs = [*product(INTEGERS, INTEGERS), *draw_integer_pairs(300)]
    assert find_mismatches(expressions, pairs, get_exception) == {}


def test_float_operators_and_math_functions_match_python():
    unary = """sqrt log log2 log10 log1p exp exp2 expm1 sin cos tan asin acos atan sinh cosh tanh
        asinh acosh atanh erf erfc gamma lgamma fabs degrees""".split()  # noqa: SIM905
    expressions = [
        *(f"a {operator} b" for operator in ("+", "*", "/", "//", "%", "**")),
        *(f"math.{name}(a)" for name in unary),
        *(f"math.{name}(a, b)" for name in ("pow", "hypot", "atan2", "copysign")),
        "a ** 2", "a ** 0.5", "a ** -1", "math.ldexp(a, 100)", "min(a, b)", "max(a, b)",
        "float(math.sqrt(a) < 1)", "round(a, 2)", "round(a, -1)",
    ]  # fmt: skip

    def get_exception(expression, a, b):
        is_complex = expression == "a ** b" and -math.inf < a < 0 and b % 1 > 0
        return ValueError if is_complex else None

    assert find_mismatches(expressions, list(product(FLOATS, FLOATS)), get_exception) == {}


def store_in_array(value, dtype):
    array = np.zeros(1, dtype)
    array[0] = value
    return int(array[0])


def test_conversions_to_integers_match_python():
    expressions = [
        "int(a)", "round(a)", "math.floor(a)", "math.ceil(a)", "math.trunc(a)", "int(np.int64(a))",
        "store_in_array(a, np.int64)", "store_in_array(b, np.uint8)", "int(np.int8(b))",
        "int(np.array([b, 1], np.uint8)[0])",
        "int(np.array([x * b for x in range(2)], np.int8)[1])",
    ]  # fmt: skip
    pairs = list(product(FLOATS, (-129, -128, -1, 0, 127, 128, 255, 256)))
    assert find_mismatches(expressions, pairs) == {}


def test_round_to_digits_equals_python_at_ties():
    compiled = compile_function(lambda value, digits: round(value, digits), 0.0, 0)
    rng = random.Random(0)
    for _ in range(20_000):
        digits = rng.randint(-4, 8)
        value = float(f"{rng.randint(-(10**6), 10**6)}5e{-digits - 1}")
        assert compiled(value, digits) == round(value, digits), (value, digits)


def count_positive(first, second):
    return (first > 0) + (second > 0)


def test_numpy_scalars_follow_numpy_rules():
    expressions = [
        "(COUNTS[a % 3] > 0) + (COUNTS[b % 3] > 0)",
        "(COUNTS[a % 3] > 0) + (b > 0)",
        "(RANKS[a % 3] > 1) + (RANKS[b % 3] > 1)",
        "count_positive(BYTES[a], b)",
        "sum([COUNTS[a % 3] > 0, COUNTS[b % 3] > 0])",
        "~(COUNTS[a % 3] > 0)",
        "BYTES[a] + BYTES[b]",
        "BYTES[a] - BYTES[b]",
        "BYTES[a] + 50 + 50",
        "BYTES[a] + COUNTS[2] * 100",
        "int(BYTES[a]) - int(BYTES[b])",
        "sum(BYTES[a:])",
        "BYTES[a:].sum()",
        "WORDS[a] * 2",
        "np.array([x + 1 for x in BYTES])[a] * 2",
        "-WORDS[a]",
        "WORDS[a] + WORDS[b]",
        "(((COUNTS > a) + (COUNTS > b)) * 3).sum()",
        "round(PRICES[a % 3], 2)",
        "round(float(PRICES[a % 3]), 2)",
    ]
    expressions = [f"float({expression})" for expression in expressions]
    assert find_mismatches(expressions, list(product(range(4), range(4)))) == {}


def test_narrow_array_arithmetic_raises_where_numpy_wraps():
    compiled = compile_function(lambda factor: (BYTES * factor).max(), 0)
    assert compiled(1) == 200
    with pytest.raises(OverflowError, match="uint8"):
        compiled(2)


def test_uint64_wraps_as_in_numpy():
    compiled = compile_function(lambda index: HASHES[index] * HASHES[1] + HASHES[1], 0)
    assert compiled(0) == 0


def test_sum_of_bools_raises_if_class_depends_on_path():
    compiled = compile_function(lambda n: count_positive(COUNTS[1] if n < 5 else n, n), 0)
    assert compiled(0) == 1
    with pytest.raises(ValueError, match="logical or"):
        compiled(1)


def read_unassigned(a, b):
    if a > 0:
        reward = 1
    for item in range(b):
        last = item
    return sum([item for item in range(2)]) + (reward if b < 2 else last)  # noqa: C416


def index_after_overflow(a, b):
    return RANKS[2**62 * (2 + a) + 1]


def pop_smallest(a, b):
    heap = [a]
    heapq.heappush(heap, b)
    return heapq.heappop(heap)


def sort_by_parity(reverse):
    items = list(range(40))
    items.sort(key=lambda item: item % 2, reverse=reverse)
    return items


def test_statements_and_containers_match_python():
    expressions = [
        "read_unassigned(a, b)", "(list(RANKS) * a)[b]", "len(list(RANKS) + list(GRID[a]))",
        "(COUNTS + RANKS)[a]", "RANKS[1:][a]", "int(a in RANKS)", "[x for x in CODES][a]",
        "sum(x * y for x in range(a) for y in RANKS if x != b)", "pop_smallest(a, b)",
        "max(sum(x for x in row) for row in GRID)",
        "int(all(any(x > a for x in row) for row in GRID))",
        "int(any(6 // x > a for x in (3, 1, 0)))", "int(all(6 // x > a for x in (3, 1, 0)))",
        "sort_by_parity(b > 1)[a + 5 * b]",
    ]  # fmt: skip
    assert find_mismatches(expressions, list(product(range(-1, 8), range(4)))) == {}


def test_overflow_takes_precedence_over_errors_that_it_causes():
    with pytest.raises(OverflowError):
        compile_function(index_after_overflow, 0, 0)(0, 0)


def test_any_and_all_stop_drawing_at_deciding_item():
    def draw(rng):
        has_match = any(rng.random() < 0.2 for _ in range(3))
        first, second = (rng.random() for _ in range(2))
        return has_match, all(rng.random() < 0.8 for _ in range(3)), first - second, rng.random()

    compiled = compile_function(draw, Rng((1, 2)))
    for words in np.random.default_rng(0).integers(1, 2**63, (50, 2)):
        assert compiled(Rng(words)) == draw(Rng(words))


LIST_HINT = "uses a list from globals or parameters as a whole"
HINT_BY_STATEMENT = {
    "len(deck.ranks * deck.suits)": LIST_HINT,
    "len(deck.ranks + RANKS)": LIST_HINT,
    "len(GRID[n] * 2)": LIST_HINT,
    "len(RANKS[1:] + SETTINGS.ranks)": LIST_HINT,
    "len(TABLES['list'] * 2)": LIST_HINT,
    "[len(row * 2) for row in GRID]": LIST_HINT,
    "count_positive(RANKS, 1)": LIST_HINT,
    "1 if RANKS[:1] else 0": LIST_HINT,
    "RANKS.sum()": LIST_HINT,
    "GRID[0, 1]": LIST_HINT,
    "n in GRID": LIST_HINT,
    "len(SPAN * 2)": "uses a range",
    "CODES[0]": "uses a set",
    "~(n > 0)": "write not",
    "(COUNTS[n] > 0) - (n > 0)": "TypeError: numpy boolean subtract",
    "(COUNTS[n] > 0) is True": "write == for is",
    "isinstance(COUNTS[n], int)": "isinstance",
    "n == 'up'": "number with text",
    "n in ('up', 'down')": "number with text",
    "n in TABLES": "number with text",
    "n / 2 in [x for x in range(2)]": "keeps the type of its first items",
    "items = [0, 0]; items[n] += 0.5": "keeps the type of its first items",
    "items = RANKS.copy(); items[n] = 0.5": "keeps the type of its first items",
    "draws = (x for x in RANKS); sum(draws)": "as a list comprehension",
    "try: n = 1 // n\n except Exception: pass": "has a try",
}


@pytest.mark.parametrize("statement", HINT_BY_STATEMENT)
def test_compiler_rejects_unsupported_operations(statement):
    function = define_function(f"def function(n, deck):\n {statement}")
    with pytest.raises(
        TypeError, match=f"cannot compile step at line [12].*\n.*{HINT_BY_STATEMENT[statement]}"
    ):
        compile_function(function, 0, Deck([1, 2, 3, 4, 5], 4))
