"""The distributions of a simulator's `rng`, against SciPy."""

from functools import cache

import numba
import numpy as np
import pytest
from scipy import stats

import fastmc as mc
from fastmc.kernels.random import ziggurat
from fastmc.kernels.random.draws import allocate_rng, get_error_code
from fastmc.kernels.random.rng import Rng

DRAW_COUNT, PROBABILITIES = 200_000, np.array([0.2, 0.0, 0.5, 0.3])
CATEGORICAL = stats.rv_discrete(values=(range(4), PROBABILITIES))
CASES = [
    ("random()", 0, 0, stats.uniform()),
    ("uniform(a, b)", -2, 5, stats.uniform(-2, 7)),
    ("standard_normal()", 0, 0, stats.norm()),
    ("normal(a, scale=b)", 3, 2, stats.norm(3, 2)),
    ("lognormal(a, b)", 1, 0.5, stats.lognorm(0.5, scale=np.e)),
    ("exponential(a)", 3, 0, stats.expon(scale=3)),
    ("weibull(a)", 1.5, 0, stats.weibull_min(1.5)),
    ("pareto(a)", 3, 0, stats.lomax(3)),
    *(("gamma(a, b)", a, 2, stats.gamma(a, scale=2)) for a in (0.3, 1, 7)),
    *(("beta(a, b)", a, b, stats.beta(a, b)) for a, b in [(0.5, 0.5), (2, 5)]),
    *(("poisson(a)", a, 0, stats.poisson(a)) for a in (0.2, 9.9, 10, 47.5, 1e7)),
    *(
        ("binomial(int(a), b)", a, b, stats.binom(int(a), b))
        for a, b in [(9, 0.3), (20, 0.9), (100, 0.5), (1e9, 0.7)]
    ),
    *(("geometric(a)", a, 0, stats.geom(a)) for a in (0.01, 0.6)),
    *(
        ("integers(int(a), int(b))", a, b, stats.randint(a, b))
        for a, b in [(-3, 10), (0, 3 * 2**40)]
    ),
    ("integers(int(a))", 7, 0, stats.randint(0, 7)),
    ("integers(1, 6, endpoint=True)", 0, 0, stats.randint(1, 7)),
    ("choice(5)", 0, 0, stats.randint(0, 5)),
    ("choice((3, 4, 5))", 0, 0, stats.randint(3, 6)),
    ("choice(4, p=PROBABILITIES)", 0, 0, CATEGORICAL),
    ("choice(np.arange(4), p=(0.2, 0.0, 0.5, a))", 0.3, 0, CATEGORICAL),
]


@cache
def compile_sampler(call):
    """Return a function of (a, b, count) that returns draws of ``rng.<call>`` and an error code."""
    draw = numba.njit(eval(f"lambda rng, a, b: rng.{call}"))

    @numba.njit
    def sample(a, b, count):
        rng = allocate_rng(np.uint64(0x9E3779B97F4A7C15), np.uint64(12345))
        out = np.empty(count)
        for index in range(count):
            out[index] = draw(rng, a, b)
        return out, get_error_code(rng)

    return sample


@pytest.mark.parametrize(
    ("call", "a", "b", "distribution"), CASES, ids=[str(case[:3]) for case in CASES]
)
def test_rng_draws_follow_distribution(call, a, b, distribution):
    samples, error_code = compile_sampler(call)(float(a), float(b), DRAW_COUNT)
    edges = np.unique(distribution.ppf([1e-4, 1e-3, *np.linspace(0.01, 0.99, 50), 0.999, 0.9999]))
    expected = DRAW_COUNT * np.diff([0, *distribution.cdf(edges), 1])
    counts = np.bincount(np.searchsorted(edges, samples), minlength=len(expected))
    assert (error_code, counts[expected < 1e-6].sum()) == (0, 0)
    assert stats.chisquare(counts[expected > 1e-6], expected[expected > 1e-6]).pvalue > 1e-5


@pytest.mark.parametrize(
    ("call", "a", "b"),
    {case[0]: case[:3] for case in CASES if "a" in case[0].partition("(")[2]}.values(),
)
def test_rng_invalid_arguments_set_error_code_without_hanging(call, a, b):
    assert compile_sampler(call)(-1.0 if "int(" in call else np.nan, -1.0, 3)[1] > 0


@pytest.mark.parametrize(
    ("call", "a", "b", "expected"),
    [
        ("poisson(a)", 0, 0, 0),
        ("binomial(int(a), b)", 99, 1, 99),
        ("binomial(int(a), b)", 0, 0.5, 0),
        ("geometric(a)", 1, 0, 1),
    ],
)
def test_rng_degenerate_distribution_gives_constant(call, a, b, expected):
    samples, error_code = compile_sampler(call)(float(a), float(b), 100)
    assert (set(samples), error_code) == ({expected}, 0)


def test_poisson_at_maximum_mean_is_approximately_normal():
    """SciPy's quantiles fail here, and the skewness is 3e-8."""
    samples = compile_sampler("poisson(a)")(1e15, 0.0, DRAW_COUNT)[0]
    assert stats.kstest((samples - 1e15) / 1e15**0.5, "norm").pvalue > 1e-5
    assert abs(stats.kurtosis(samples)) < 5 * (24 / DRAW_COUNT) ** 0.5


@pytest.mark.parametrize(
    "call",
    [
        "random({})",
        "normal(1, size=(2, {}))",
        "integers(0, 9, {}, np.int8)",
        "choice(7, {})",
        "choice(4, size={}, replace=False, p=PROBABILITIES)",
    ],
)
def test_rng_runtime_size_matches_constant_size(call):
    constant, variable = (compile_sampler(call.format(size) + ".sum()") for size in ("3", "int(a)"))
    np.testing.assert_array_equal(constant(0.0, 0.0, 99)[0], variable(3.0, 0.0, 99)[0])


@pytest.mark.parametrize(
    ("call", "scalar_calls"),
    [
        ("poisson(PROBABILITIES * a)", "poisson(m * a) for m in PROBABILITIES"),
        ("integers([2, 9, int(a)])", "integers(n) for n in (2, 9, int(a))"),
        (
            "normal(np.array([[1], [5]]), (a, 2.0))",
            "normal(m, s) for m in (1, 5) for s in (a, 2.0)",
        ),
        (
            "binomial(9, PROBABILITIES, (2, 4))",
            "binomial(9, p) for _ in range(2) for p in PROBABILITIES",
        ),
    ],
)
def test_rng_broadcasts_array_arguments(call, scalar_calls):
    draw_array, draw_scalars = (
        eval(f"lambda rng, a: rng.{call}"),
        eval(f"lambda rng, a: [rng.{scalar_calls}]"),
    )
    expected = draw_scalars(Rng([7, 9]), 3.0)
    assert draw_array(Rng([7, 9]), 3.0).shape == draw_array(np.random.default_rng(0), 3.0).shape
    for function in draw_array, numba.njit(draw_array):
        assert function(Rng([7, 9]), 3.0).ravel().tolist() == expected


def test_rng_error_message_names_the_method():
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, rng.poisson(s - 1.0), True), actions=1)
    with pytest.raises(ValueError, match=r"rng\.poisson needs a mean from 0"):
        mc.evaluate(env, [0], episodes=9)


def test_ziggurat_is_normal_in_the_far_tails():
    @numba.njit
    def sample(count):
        generator, out = (np.uint64(0x9E3779B97F4A7C15), np.uint64(1)), np.empty(count)
        for index in range(count):
            generator, out[index] = ziggurat.standard_normal(generator)
        return out

    edges = np.linspace(-4.5, 4.5, 181)
    counts = np.histogram(sample(10_000_000), [-np.inf, *edges, np.inf])[0]
    expected = counts.sum() * np.diff([0, *stats.norm.cdf(edges), 1])
    assert stats.chisquare(counts, expected).pvalue > 1e-5
    areas = ziggurat._WIDTHS[:-1] * np.diff(ziggurat._HEIGHTS)
    np.testing.assert_allclose(areas, areas[0], rtol=1e-8)


def test_poisson_constant_mean_matches_runtime_mean():
    constant, variable = compile_sampler("poisson(9.5)"), compile_sampler("poisson(a)")
    np.testing.assert_array_equal(
        constant(0.0, 0.0, DRAW_COUNT)[0], variable(9.5, 0.0, DRAW_COUNT)[0]
    )
