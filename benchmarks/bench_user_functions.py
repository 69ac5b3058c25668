"""Your own methods, and more questions."""

from functools import partial

import numpy as np
import pytest
from numba import njit

import fastmc as mc

from .timing import check_estimate, time_as_baseline

BLACKJACK, LAKE = mc.Blackjack(), mc.MDP.from_gymnasium("FrozenLake8x8-v1")
BEST = mc.exact.control(LAKE, gamma=0.99).policy
NEAR_OPTIMAL = 0.98 * BEST + 0.005
# A horizon keeps blackjack on the general MDP kernel.
PROBLEMS = {
    "blackjack": (
        BLACKJACK,
        BLACKJACK.stick_on(17),
        BLACKJACK.stick_on(16),
        BLACKJACK.uniform_policy(),
        50,
        5e7,
    ),
    "the 8x8 lake": (LAKE, BEST, NEAR_OPTIMAL, NEAR_OPTIMAL, None, 2e6),
}
each_problem = pytest.mark.parametrize("name", PROBLEMS)


def estimate_ordinary(episode):
    total, ratio = 0.0, 1.0
    for step in range(len(episode.rewards)):
        total += episode.rewards[step]
        ratio *= episode.ratios[step]
    return total * ratio, 1.0


def update_average(learner, episode):
    total = 0.0
    for step in range(len(episode.rewards) - 1, -1, -1):
        total = episode.rewards[step] + episode.gamma * total
        pair = episode.states[step], episode.actions[step]
        learner.q[pair] += (total - learner.q[pair]) / learner.visits[pair]


@each_problem
def test_estimator(bench, name):
    env, policy, _, behavior, _, episodes = PROBLEMS[name]
    job = partial(mc.evaluate, env, policy, behavior=behavior, episodes=episodes, threads=1, seed=0)
    baseline = time_as_baseline('`"ordinary"`', partial(job, estimator="ordinary"), episodes)
    title, user_job = f"Your own estimator on {name}", partial(job, estimator=estimate_ordinary)
    check_estimate(
        bench.time_with_baseline(title, user_job, baseline, episodes, "episodes", 0.5, 3),
        mc.exact.evaluate(env, policy),
    )


@each_problem
def test_update(bench, name):
    env, episodes = PROBLEMS[name][0], PROBLEMS[name][-1] / 5
    job = partial(mc.control, env, episodes=episodes, gamma=1 if env is BLACKJACK else 0.9, seed=0)
    baseline, user_job = (
        time_as_baseline("`batch=1`", partial(job, batch=1), episodes),
        partial(job, update=update_average),
    )
    bench.time_with_baseline(
        f"Your own update rule on {name}", user_job, baseline, episodes, "episodes", 2 / 3, 3
    )


def update_q_learning(learner, step):
    q, pair = learner.q, (step.state, step.action)
    next_value = q[step.next_state].max() if step.next_state >= 0 else 0.0
    q[pair] += learner.step_size * (step.reward + learner.gamma * next_value - q[pair])


@njit
def run_cliff_q_learning(episodes, rng):
    q = np.zeros((48, 4))
    for _ in range(episodes):
        state = 36
        while state != 47:
            action = rng.integers(0, 4) if rng.random() < 0.1 else q[state].argmax()
            row = min(max(state // 12 + (action == 2) - (action == 0), 0), 3)
            next_state = 12 * row + min(max(state % 12 + (action == 1) - (action == 3), 0), 11)
            next_state, reward = (36, -100.0) if 36 < next_state < 47 else (next_state, -1.0)
            q[state, action] += 0.5 * (reward + q[next_state].max() - q[state, action])
            state = next_state
    return q


def test_on_step(bench):
    cliff, episodes = mc.MDP.from_gymnasium("CliffWalking-v1"), 500_000
    job = partial(
        mc.control, cliff, on_step=update_q_learning, step_size=0.5, episodes=episodes, seed=0
    )
    loop = partial(run_cliff_q_learning, episodes, np.random.default_rng(0))
    baseline = time_as_baseline("`@njit` loop", loop, episodes)
    result = bench.time_with_baseline(
        "Q-learning on the cliff", job, baseline, episodes, "episodes", 1, 3
    )
    assert result.q[36].max() == pytest.approx(loop()[36].max())


@each_problem
@pytest.mark.parametrize(("function", "max_ratio"), [("difference", 2.5), ("distribution", 1.5)])
def test_question(bench, name, function, max_ratio):
    env, policy, other, _, horizon, episodes = PROBLEMS[name]
    call = {"episodes": 2 * episodes, "horizon": horizon, "threads": 1, "seed": 0}
    baseline = time_as_baseline(
        "`evaluate`", partial(mc.evaluate, env, policy, **call), 2 * episodes
    )
    job = partial(getattr(mc, function), env, policy, *[other] * (function == "difference"), **call)
    bench.time_with_baseline(
        f"`{function}` on {name}", job, baseline, 2 * episodes, "episodes", 1 / max_ratio, 5
    )


def test_curves(bench):
    runs = mc.sweep(mc.control, {}, env=BLACKJACK, episodes=1e5, runs=1000, batch=1, seed=0)
    job = partial(mc.exact.learning_curve, runs)
    assert len(bench.time("The exact curves of 1,000 blackjack runs", job, limit=2)) == 1000
