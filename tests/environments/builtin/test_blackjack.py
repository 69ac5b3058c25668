"""The rules of `Blackjack`, and its exact values."""

import gymnasium
import numpy as np
import pytest

import fastmc as mc
from fastmc.environments.builtin.blackjack import compute_total
from fastmc.kernels.sources import blackjack_rules
from problems.small_mdps import BLACKJACK, SOFT_13, SOFT_13_VALUE, STICK_20
from tests.common import assert_sample_mean


def approx_7_decimals(expected):
    return pytest.approx(expected, abs=6e-8)


@pytest.mark.parametrize(
    ("card_values", "expected"),
    [
        ([1, 1], (12, True)),
        ([2, 9, 1], (12, False)),
        ([1, 2, 1], (14, True)),
        ([1, 10, 1], (12, False)),
        ([2, 3, 1], (16, True)),
    ],
)
def test_add_card_counts_at_most_one_ace_as_11(card_values, expected):
    hand = 0, 0
    for value in card_values:
        hand = blackjack_rules.add_card(*hand, value)
    assert compute_total(*hand) == expected


def test_blackjack_states_are_in_c_order():
    order = [(s, d, u) for s in range(12, 22) for d in range(1, 11) for u in (False, True)]
    assert list(BLACKJACK.states) == order
    assert list(mc.Blackjack("book").states) == order + [("natural", d) for d in range(1, 11)]
    assert BLACKJACK.start[1::2].sum() == approx_7_decimals(0.1619397)


@pytest.mark.parametrize(
    ("naturals", "stick_20", "optimal", "drawn_21"),
    [
        ("ordinary", -0.3535540, -0.0465560, 0.6384419),
        ("book", -0.3501111, -0.0431131, 0.6384419),
        ("casino", -0.3554149, -0.0467564, 0.3307496),
    ],
)
def test_blackjack_matches_known_values_under_each_rule(naturals, stick_20, optimal, drawn_21):
    game = mc.Blackjack(naturals)
    assert mc.exact.evaluate(game, STICK_20, start=SOFT_13) == pytest.approx(
        SOFT_13_VALUE, abs=1e-14
    )
    assert mc.exact.evaluate(game, STICK_20) == approx_7_decimals(stick_20)
    assert mc.exact.evaluate(game, STICK_20, start=(21, 1, True)) == approx_7_decimals(drawn_21)
    optimum = mc.exact.control(game)
    assert game.start @ optimum.v == approx_7_decimals(optimal)
    limits = [[17, 13, 13, 12, 12, 12, 17, 17, 17, 17], [19, 18, 18, 18, 18, 18, 18, 18, 19, 19]]
    hits = [total < limits[usable][dealer - 1] for total, dealer, usable in BLACKJACK.states]
    assert optimum.greedy[:200].tolist() == hits


def test_blackjack_matches_known_action_values_and_optima():
    casino = mc.Blackjack("casino", natural_pays=1.5)
    assert casino.start @ mc.exact.control(casino).v == approx_7_decimals(-0.0242081)
    q = mc.exact.predict(BLACKJACK, STICK_20).q
    assert q[BLACKJACK.index(SOFT_13)].tolist() == approx_7_decimals([-0.2927837, -0.2772042])
    # Sticking on 12 wins only if the dealer busts.
    for dealer, bust_probability in (2, 0.353608), (6, 0.423150):
        win_probability = (q[BLACKJACK.index((12, dealer, False)), 0] + 1) / 2
        assert win_probability == pytest.approx(bust_probability, abs=1e-6)
    epsilon_soft, optimum = mc.exact.control(BLACKJACK, epsilon=0.1), mc.exact.control(BLACKJACK)
    differing = BLACKJACK.get_state_labels(epsilon_soft.greedy != optimum.greedy)
    assert differing == [(12, 3, False), (16, 10, False)]


@pytest.mark.parametrize("sab", [True, False])
def test_blackjack_matches_gymnasium_rollouts(sab):
    env = gymnasium.make("Blackjack-v1", sab=sab)
    game, returns = mc.MDP.from_gymnasium(env), []
    assert game.naturals == ("book" if sab else "ordinary")
    env.reset(seed=0)
    for _ in range(20_000):
        (total, _, _), terminated = env.reset()[0], False
        while not terminated:
            (total, _, _), reward, terminated, _, _ = env.step(int(total < 20))
        returns.append(reward)
    assert_sample_mean(returns, mc.exact.evaluate(game, STICK_20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"naturals": "vegas"}, "naturals must be one of"),
        ({"natural_pays": 1.5}, "natural_pays needs"),
        ({"naturals": "book", "natural_pays": np.nan}, "finite"),
        ({"dealer_hits_soft_17": "no"}, "True or False"),
    ],
)
def test_blackjack_rejects_invalid_rules(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.Blackjack(**options)
