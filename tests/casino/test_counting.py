"""Card counting: validation, bet ramps, indices and bankroll statistics."""

import json
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import fastmc as mc
from fastmc.backends.executor import Executor
from fastmc.casino import shoe_jobs
from fastmc.cli import main
from problems.casino_strategies import COUNTER, S17, SHOE
from tests.casino import reference_dealer
from tests.common import assert_within_stderrs

MONEY = {0: 25, 1: 50, 2: 100, 3: 200, 4: 300}
LATE = SHOE.replace(surrender="late")


def test_estimate_is_in_the_units_of_the_bets():
    dollars = COUNTER.replace(
        bets={count: 25 * bet for count, bet in COUNTER.bets.items()}, minimum=25
    )
    scaled, units = (mc.evaluate(SHOE, x, episodes=1e7, seed=0) for x in (dollars, COUNTER))
    assert (scaled.value, scaled.score) == pytest.approx((25 * units.value, units.score))
    assert scaled.best_ramp(8) == {count: 25 * bet for count, bet in units.best_ramp(8).items()}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mc.Counting(S17, bets=MONEY), "pass minimum=, the bet below a count of 0"),
        (lambda: mc.Counting(S17, bets={1: 50, 2: 100}), "pass minimum="),
        (lambda: mc.Counting(S17, [1, 1, 1, 1, 1, 0, 0, 0, -1, -1]), "'hi-lo' from 2 to the ace"),
        (lambda: mc.Counting(S17, "zen", indices="fab-4"), "are Hi-Lo's"),
        (lambda: mc.evaluate(mc.Casino(), COUNTER, episodes=9), "cut_card=234"),
        (lambda: mc.control(mc.Casino(), count="ko", episodes=9), "no cut_card"),
        (lambda: mc.Counting(S17, indices={("hard 16", 9): [(1, "S", "H")] * 2}), "given twice"),
    ],
)
def test_counting_rejects_misleading_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_counting_accepts_tags_by_card():
    tags = dict.fromkeys(range(2, 7), 1) | dict.fromkeys("TJQKA", -1)
    assert mc.Counting(S17, tags) == mc.Counting(S17, "hi-lo")


def test_ko_has_the_published_first_count():
    counter = mc.Counting(S17, "ko", {-4: 2, -1: 4, 2: 8})
    default, explicit = (
        mc.evaluate(SHOE, x, episodes=1e6, seed=0)
        for x in (counter, counter.replace(first_count=-20))
    )
    assert default == explicit


def test_surrender_and_play_indices_match_the_reference_dealer():
    counter = COUNTER.replace(chart=LATE.basic_strategy(), indices="illustrious-18+fab-4")
    casino = LATE.replace(decks=1, cut_card=40)
    strategy = shoe_jobs.PlayerStrategy(casino, counter)
    histogram = strategy.sample_rounds(512 * 12, 0, 0, Executor())[:32].sum(axis=(0, 1))
    wins, expected_rounds = mc.evaluate(casino, episodes=1).wins, Counter()
    for (_, win), rounds in reference_dealer.count_rounds(casino, counter, 0, 64, 12).items():
        expected_rounds[win] += rounds
    actual_rounds = Counter()
    for win, rounds in zip(wins, histogram, strict=True):
        actual_rounds[win] += rounds
    assert +actual_rounds == expected_rounds
    assert expected_rounds[-0.5] > 0.03 * histogram.sum()


def test_best_ramp_may_sit_out_and_does_not_overfit():
    back_counter = COUNTER.replace(bets={-99: 0, 1: 1, 2: 2, 3: 3, 5: 4})
    precise = mc.evaluate(SHOE, back_counter, episodes=3e8, seed=0)
    by_count = precise.by_count

    def compute_score(ramp):
        bets = back_counter.replace(bets=ramp).bets_at(by_count.index)
        mean = (by_count.frequency * bets * by_count.value).sum()
        return 1e6 * mean**2 / (by_count.frequency * bets**2 * by_count.variance).sum()

    assert compute_score(precise.best_ramp(4)) >= compute_score(back_counter.bets)
    noisy = [
        mc.evaluate(SHOE, back_counter, episodes=3e6, seed=seed).best_ramp(4) for seed in range(9)
    ]
    assert np.median(list(map(compute_score, noisy))) > 0.95 * compute_score(back_counter.bets)


def test_trip_matches_simulated_bankrolls():
    estimate = mc.evaluate(SHOE, COUNTER, episodes=1e8, seed=0)
    trip, trip_count = estimate.trip(bankroll=400, hours=100), 3000
    wins, probabilities = (
        (estimate.bets[:, None] * estimate.wins).ravel(),
        estimate.rounds.ravel() / estimate.episodes,
    )
    paths = (
        np.random.default_rng(0).choice(wins, (trip_count, 10_000), p=probabilities).cumsum(axis=1)
    )
    ruined = paths.min(axis=1) <= -400
    fractions = np.array([ruined.mean(), (~ruined & (paths[:, -1] > 0)).mean()])
    assert_within_stderrs(
        fractions, np.sqrt(fractions * (1 - fractions) / trip_count), [trip.ruin, trip.chance_ahead]
    )
    assert paths[:, -1].std() == pytest.approx(trip.sd, rel=4 / (2 * trip_count) ** 0.5)
    assert trip.bankroll_for(trip.ruin) == pytest.approx(400)
    assert trip.n0 * estimate.value == pytest.approx(trip.n0**0.5 * estimate.sd)


def test_score_and_risk_of_ruin_have_calibrated_errors():
    runs = [mc.evaluate(SHOE, COUNTER, episodes=5e6, seed=seed) for seed in range(40)]
    risks = [run.risk_of_ruin(1000) for run in runs]
    for values, errors in (
        ([x.score for x in runs], [x.score_stderr for x in runs]),
        (risks, [x.stderr for x in risks]),
    ):
        assert np.median(errors) == pytest.approx(np.std(values), rel=4 / 80**0.5)


def test_hand_values_with_early_surrender_precede_the_peek():
    early, late = (mc.Casino(surrender=x).hand_values((10, 2), "A") for x in ("early", "late"))
    natural = 95 / 309
    assert early["hit"] == pytest.approx((1 - natural) * late["hit"] - natural, abs=1e-3)
    assert early["surrender"] == -0.5 > early["hit"]


def test_counting_plot_shows_insurance_and_inherited_indices():
    ax = COUNTER.plot()
    assert "insurance from +3" in ax.get_title()
    assert [text.get_text() for text in ax.texts].count("Dh +4") == 4  # Ten, and a pair of fives.


def test_casino_command_bets_in_money_and_learns_indices(tmp_path):
    def run_command(*arguments):
        return CliRunner().invoke(main, ["casino", "--seed=0", "--episodes=1e6", *arguments])

    assert "pass --minimum" in run_command("--bets=0:25,1:50").stderr
    options = "--bets=1:50,2:100", "--minimum=25", "--bankroll=2e4", "--hours=300"
    output = run_command(*options, "--indices=illustrious-18", "--index=hard 15,10,0,R,H").stdout
    assert "bets 25, 50 from 1, 100 from 2, 18 indices" in output
    assert "ruin in the trip" in output
    assert run_command(*options, f"--learn={tmp_path / 'mine.csv'}").exit_code == 0
    report = json.loads(
        run_command(*options, f"--indices={tmp_path / 'mine.csv'}", "--json").stdout
    )
    assert 0 < report["trip"]["ruin"] < 1
