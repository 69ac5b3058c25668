"""Casino blackjack. The exact edges of finite shoes are from Eric Farmer's analyzer."""

import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings

import fastmc as mc
from fastmc.backends.blocks import Blocks
from fastmc.backends.executor import Executor
from fastmc.casino import shoe_jobs
from fastmc.casino.counting import as_counter
from fastmc.casino.index_fitting import PairedDifference, find_crossing
from fastmc.cli import main
from problems.casino_strategies import (
    COUNTER,
    H17,
    S17,
    SHOE,
    SHOE_VALUE,
    count_matching_indices,
    make_random_casino,
    make_random_chart,
    make_random_counter,
)
from problems.small_mdps import BLACKJACK
from tests.casino import reference_dealer
from tests.common import assert_within_stderrs, seeds

SOFT, LATE = {"dealer_hits_soft_17": True}, {"surrender": "late"}
EDGES = [
    (1, {}, -0.1119224),
    (1, {"double_after_split": False, "split_hands": 2}, 0.0418198),
    (1, SOFT | LATE, 0.0474745),
    (2, {}, 0.1958316),
    (2, SOFT, 0.3939404),
    (6, {}, 0.4059224),
    (6, {"split_hands": 2}, 0.4599356),
    (6, {"double_after_split": False}, 0.5476290),
    (6, LATE | {"resplit_aces": True}, 0.2643489),
    (6, SOFT, 0.6181488),
    (8, SOFT | LATE, 0.5547798),
]
INFINITE_EDGES = [
    ({}, 0.511733637),
    (LATE, 0.426223165),
    (SOFT, 0.731095772),
    ({"split_hands": 2}, 0.570388012),
    ({"peek": False}, 0.625264042),
    ({"surrender": "early"}, -0.121625695),
]


@pytest.mark.parametrize(("decks", "rules", "edge"), EDGES)
def test_exact_evaluate_matches_published_edges(decks, rules, edge):
    casino, chart = mc.Casino(decks, **rules), H17 if "dealer_hits_soft_17" in rules else S17
    assert -100 * mc.exact.evaluate(casino, chart) == pytest.approx(edge, abs=5e-8)
    assert mc.exact.evaluate(casino, casino.basic_strategy()) >= -edge / 100 - 5e-10


@pytest.mark.parametrize(("rules", "edge"), INFINITE_EDGES)
def test_basic_strategy_is_optimal_for_an_infinite_shoe(rules, edge):
    casino = mc.Casino(math.inf, **rules)
    assert -100 * mc.exact.evaluate(casino, casino.basic_strategy()) == pytest.approx(
        edge, abs=5e-10
    )


def test_basic_strategy_matches_the_published_chart():
    frame = mc.Casino(**SOFT, **LATE).basic_strategy().to_frame()
    differs = (frame != H17.to_frame().replace("Ph", "P")).stack()
    # Three cards that make 16 do better to stand, and two aces that cannot split to double.
    assert differs[differs].index.tolist() == [("hard 16", "10"), ("soft 12", "6")]


def test_basic_strategy_has_no_cell_that_can_be_improved():
    rng = np.random.default_rng(0)
    for casino in (make_random_casino(rng) for _ in range(2)):
        best = mc.exact.evaluate(casino, chart := casino.basic_strategy())
        for _ in range(60):
            codes, cell = chart.codes.copy(), (rng.integers(38), rng.integers(10))
            codes[cell] = make_random_chart(rng).codes[cell]
            assert mc.exact.evaluate(casino, mc.Chart(codes)) <= best + 1e-12


def test_hand_values_match_reference_values():
    six, one = mc.Casino().hand_values, mc.Casino(1, split_hands=2).hand_values
    result = six((10, 6), "T")["stand"], six((6, 5), 6)["double"], one(("A", "A"), 6)["split"]
    assert result == pytest.approx([-0.540954439, 0.682664696, 0.758276019], abs=5e-10)
    assert mc.Casino(**LATE).hand_values((10, 6), 1)["surrender"] == pytest.approx(-0.5)
    assert list(six((4, 4, 8), 10)) == ["stand", "hit"]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(seeds)
def test_evaluate_matches_the_exact_value(seed):
    rng = np.random.default_rng(seed)
    casino, chart = make_random_casino(rng), make_random_chart(rng)
    result = mc.evaluate(casino, chart, episodes=4e7, seed=seed)
    assert result.episodes == 4e7
    assert_within_stderrs(result.value, result.stderr, mc.exact.evaluate(casino, chart))


@pytest.mark.parametrize("seed", range(14))
def test_shoe_kernel_matches_the_reference_dealer_on_the_same_cards(seed):
    rng = np.random.default_rng(seed)
    decks, cut_card = [(1, 52), (1, 47), (2, 30), (1, None), (math.inf, None)][seed % 5]
    casino = make_random_casino(rng, decks=decks, cut_card=cut_card, peek=seed % 2)
    player = make_random_counter(rng) if casino.finite and seed < 10 else make_random_chart(rng)
    strategy, shoes = shoe_jobs.PlayerStrategy(casino, player), 3 if cut_card else 20
    lanes, counts = 8 * 64, strategy.get_count_range()
    histogram = strategy.sample_rounds(lanes * shoes, 0, seed, Executor())[:32].sum(axis=0)
    wins = mc.evaluate(casino, episodes=1).wins
    actual_rounds, expected_rounds = Counter(), Counter()
    for row, column in np.argwhere(histogram):
        actual_rounds[counts[row], wins[column]] += histogram[row, column]
    for (count, win), rounds in reference_dealer.count_rounds(
        casino, as_counter(player), seed, 64, shoes
    ).items():
        expected_rounds[np.clip(count, counts[0], counts[-1]), win] += rounds
    assert actual_rounds == expected_rounds


@pytest.mark.long
def test_evaluate_with_a_cut_card_matches_the_reference_value():
    result = mc.evaluate(SHOE, S17, episodes=1e9, seed=0)
    assert_within_stderrs(result.value, math.hypot(result.stderr, 4e-6), SHOE_VALUE)
    assert result.episodes / result.shoes == pytest.approx(43.12, abs=0.006)
    assert result.sd == pytest.approx(1.1542, abs=2e-4)


def test_round_distribution_matches_the_exact_one():
    result = mc.evaluate(mc.Casino(split_hands=2), S17, episodes=2e8, seed=0)
    fractions = pd.Series(result.rounds[0] / result.episodes).groupby(result.wins).sum()
    exact = np.array([197803, 1710943, 42643194, 434165478, 87887007, 326320040, 45322988])
    exact = np.append(exact, [59181286, 2175592, 395670]) / 1e9
    assert fractions[fractions > 0].index.tolist() == [-4, -3, -2, -1, 0, 1, 1.5, 2, 3, 4]
    assert_within_stderrs(fractions[fractions > 0], np.sqrt(exact * (1 - exact) / 2e8), exact)
    assert result.sd == pytest.approx(1.146391463, abs=3e-4)


@pytest.fixture(scope="module")
def counting_estimate():
    return mc.evaluate(SHOE, COUNTER, episodes=1e9, seed=0)


def test_counting_matches_reference_values(counting_estimate):
    assert_within_stderrs(
        counting_estimate.value, math.hypot(counting_estimate.stderr, 0.00012), 0.01723
    )
    assert (counting_estimate.sd, counting_estimate.mean_bet) == pytest.approx(
        (3.907, 2.084), abs=0.004
    )
    assert counting_estimate.score == pytest.approx(
        1e6 * (counting_estimate.value / counting_estimate.sd) ** 2
    )
    by_count = 100 * counting_estimate.by_count.loc[-2:4]
    fractions = [12.38, 18.91, 26.67, 11.82, 6.50, 3.69, 2.10]
    np.testing.assert_allclose(by_count.frequency, fractions, atol=0.025)
    values = [-1.088, -0.622, -0.182, 0.417, 0.943, 1.494, 2.035]
    assert_within_stderrs(by_count.value, 2**0.5 * by_count.stderr, values)


def test_best_ramp_raises_the_score_and_risk_of_ruin_matches_its_reference(counting_estimate):
    ramp = counting_estimate.best_ramp(12)
    assert (min(ramp), max(ramp.values())) == (1, 12)
    by_count = counting_estimate.by_count
    bets = COUNTER.replace(bets=ramp).bets_at(by_count.index)
    mean = (by_count.frequency * bets * by_count.value).sum()
    assert (
        1e6 * mean**2 / (by_count.frequency * bets**2 * by_count.variance).sum()
        > counting_estimate.score
    )
    assert counting_estimate.risk_of_ruin(1000) == pytest.approx(0.105, abs=0.005)
    assert mc.evaluate(SHOE, episodes=1e7, seed=0).risk_of_ruin(1000) == 1


def test_counting_sits_out_at_a_bet_of_zero():
    result = mc.evaluate(SHOE, COUNTER.replace(bets={-999: 0, 2: 1}), episodes=1e6, seed=0)
    with_bets = result.by_count.loc[2:]
    assert result.mean_bet == pytest.approx(with_bets.frequency.sum())
    assert result.value == pytest.approx(with_bets.frequency @ with_bets.value)
    never = mc.evaluate(SHOE, COUNTER.replace(bets={-999: 0, 45: 1}), episodes=1e5, seed=0)
    assert never.value == 0
    assert never.stderr == pytest.approx(3**0.5 / never.episodes, rel=0.01)  # Rule of three.


def test_intervals_have_nominal_coverage(counting_estimate):
    runs = [mc.evaluate(SHOE, COUNTER, episodes=1e5, seed=seed + 1) for seed in range(1000)]
    coverage = np.mean(
        [low < counting_estimate.value < high for low, high in (x.interval() for x in runs)]
    )
    assert_within_stderrs(coverage, math.sqrt(0.95 * 0.05 / len(runs)), 0.95)


@pytest.mark.parametrize(("decks", "cut_card"), [(1, 1), (1, 26), (8, 400), (100, 5000)])
def test_evaluate_deals_about_the_requested_rounds(decks, cut_card):
    result = mc.evaluate(mc.Casino(decks, cut_card), S17, episodes=1e6, seed=0)
    assert result.episodes == pytest.approx(1e6, rel=0.01)


def test_evaluate_is_reproducible_across_threads_dask_and_stores(tmp_path):
    from distributed import Client

    call = {"policy": COUNTER, "episodes": 3e6, "seed": 1}
    single_thread = mc.evaluate(SHOE, threads=1, **call)
    assert mc.evaluate(SHOE, **call) == single_thread != mc.evaluate(SHOE, **call | {"seed": 2})
    grid = {"env": [SHOE, SHOE.replace(cut_card=260), SHOE.replace(**SOFT)]}
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        assert mc.evaluate(SHOE, client=client, **call) == single_thread
        swept = mc.sweep(mc.evaluate, grid, client=client, store=tmp_path / "s.db", **call)
    cached = mc.sweep(mc.evaluate, grid, store=tmp_path / "s.db", **call)
    assert cached.result.tolist() == swept.result.tolist()
    assert swept.score.nunique() == len(mc.read_sweep(tmp_path / "s.db")) == 3
    bets = {"policy": [COUNTER, COUNTER.replace(bets={1: 3})]}
    assert mc.sweep(mc.evaluate, bets, env=SHOE, episodes=1e5).mean_bet.nunique() == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long
def test_control_approaches_basic_strategy(seed):
    casino = make_random_casino(np.random.default_rng(seed), peek=seed % 2)
    result = mc.control(casino, episodes=4e7, seed=seed)
    best = mc.exact.evaluate(casino, casino.basic_strategy())
    assert -1e-9 < best - mc.exact.evaluate(casino, result.policy) < 1.5e-4
    assert (result.episodes, len(result.undecided) < 90) == (4e7, True)


@pytest.mark.long
def test_control_learns_the_indices():
    result = mc.control(SHOE, count=COUNTER, episodes=1.5e8, seed=0)
    assert (count_matching_indices(result.policy) >= 16, result.policy.bets) == (True, COUNTER.bets)
    first = result.to_frame().query("hand != 'insurance'").iloc[0]
    assert (first["hand"], first["dealer"], 0 < first["stderr"] < 0.2) == ("hard 16", 10, True)
    assert json.dumps(result.to_dict())
    gains = result.to_frame().set_index("hand").gain
    assert gains["insurance"] == pytest.approx(0.0012, rel=0.3)  # A flat bettor's is a tenth of it.
    assert result.plot().texts


def test_control_does_not_depend_on_threads(tmp_path):
    call = {"env": mc.Casino(1, 52), "count": "ko", "episodes": 1e6}
    row = mc.sweep(mc.control, {}, seed=0, store=tmp_path / "s.db", **call).iloc[0]
    assert mc.control(**call, seed=row.seed, threads=1) == row.result
    assert mc.sweep(mc.control, {}, store=tmp_path / "s.db", **call).result[0] == row.result


def test_crossing_stderr_is_calibrated():
    rng, counts = np.random.default_rng(0), np.arange(-12, 13)
    visits, z_scores = np.rint(1e6 * 0.6 ** np.abs(counts)), []
    for _ in range(400):
        sums = rng.normal(visits * 0.01 * (counts - 2.3), np.sqrt(visits))
        result = find_crossing(PairedDifference(visits, sums, visits), counts, 3)
        z_scores.append((result.location - 2.3) / result.stderr)
    assert_within_stderrs(np.mean(np.square(z_scores)), math.sqrt(2 / 400), 1)
    assert (
        find_crossing(PairedDifference(visits, rng.normal(0, np.sqrt(visits)), visits), counts, 3)
        is None
    )


def test_evaluate_splits_a_large_job_for_many_cores(monkeypatch):
    block_counts = []
    monkeypatch.setattr(shoe_jobs, "Blocks", lambda *x: block_counts.append(x[2]) or Blocks(*x))
    mc.evaluate(mc.Casino(), S17, episodes=1e8)
    assert block_counts == [256]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mc.Casino(decks=0), "decks"),
        (lambda: mc.Casino(decks=1.5), "decks"),
        (lambda: mc.Casino(1, 53), "cut_card must be an integer from 1 to 52"),
        (lambda: mc.Casino(math.inf, 100), "no cut_card"),
        (lambda: mc.Casino(natural_pays=math.nan), "natural_pays"),
        (lambda: mc.Casino(double="8-11"), "double"),
        (lambda: mc.Casino(surrender=True), "surrender"),
        (lambda: mc.Casino(peek="no"), "peek"),
        (lambda: mc.Casino(split_hands=2, resplit_aces=True), "resplit_aces"),
        (lambda: mc.Counting(S17, "high-low"), "'hi-lo'"),
        (lambda: mc.Counting(S17, [1] * 9), "ten numbers"),
        (lambda: mc.Counting(S17, bets={1: -2}), "the bet at count 1"),
        (lambda: mc.Counting(S17, bets={0.5: 2}), "a count in bets"),
        (lambda: mc.Counting(S17, indices={("hard 16", 12): (0, "S", "H")}), "12 is not a card"),
        (lambda: mc.Counting(S17, indices={("hard 16", 10): 0}), "hard 16 against 10"),
        (lambda: mc.exact.evaluate(SHOE, S17), "cut card"),
        (lambda: mc.exact.evaluate(mc.Casino(), COUNTER), "Counting"),
        (lambda: mc.evaluate(mc.Casino(math.inf), COUNTER, episodes=9), "no count"),
        (lambda: mc.evaluate(SHOE, BLACKJACK.stick_on(17), episodes=9), "by a chart"),
        (lambda: mc.evaluate(SHOE, S17, episodes=9, gamma=0.9), "gamma="),
        (lambda: mc.control(SHOE, episodes=9, batch=1), "batch="),
        (lambda: mc.control(BLACKJACK, episodes=9, count="hi-lo"), "for a Casino"),
        (lambda: mc.predict(SHOE, S17, episodes=9), "predict does not take a Casino"),
        (lambda: mc.Casino(1).hand_values((2, 2, 2, 2), 2), "does not hold"),
    ],
)
def test_casino_rejects_invalid_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_chart_plot_marks_only_effective_differences(counting_estimate):
    rings = S17.replace({("hard 12", 2): "S"}).plot().collections[0].get_offsets()
    assert [0, 8] in rings.tolist()
    assert len(rings) == len(S17.plot().collections[0].get_offsets()) + 1 <= 3
    assert counting_estimate.plot().get_ylabel() == "Player's edge, %"


def test_casino_command_matches_the_api(tmp_path):
    def run_command(*arguments):
        return CliRunner().invoke(main, ["casino", "--seed=0", "--episodes=1e6", *arguments])

    assert "0.4059224 %" in run_command().stdout
    assert run_command("--decks=inf", "--no-peek", f"--out={tmp_path / 'c.csv'}").exit_code == 0
    assert mc.read_chart(tmp_path / "c.csv") == mc.Casino(math.inf, peek=False).basic_strategy()
    result = json.loads(run_command("--bets=1:2,2:4", "--index=hard 16,10,0,S,H", "--json").stdout)
    counter = mc.Counting(SHOE.basic_strategy(), bets={1: 2, 2: 4})
    counter = counter.replace(indices={("hard 16", 10): (0, "S", "H")})
    assert result["value"] == mc.evaluate(SHOE, counter, episodes=1e6, seed=0).value
    assert "not a ramp" in run_command("--bets=1=2").stderr
