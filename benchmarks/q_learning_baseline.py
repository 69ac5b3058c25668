"""Hand-written Q-learning, and the time that a learner takes to reach MAX_REGRET."""

from functools import partial
from itertools import product

import numpy as np
from numba import njit

import fastmc as mc

from .timing import measure_seconds

MAX_REGRET, MAX_STEPS = 0.01, 1 << 24


@njit
def run_q_learning(table, gamma, steps, seed, power, epsilon, initial_value, length):
    """Learn on a `FamilyMember`'s `table`, at step size visits**-`power`, truncated at `length`."""
    start, thresholds, next_states, rewards, terminates = table
    np.random.seed(seed)
    q, visits = np.full(thresholds.shape[:2], initial_value), np.zeros(thresholds.shape[:2])
    state, age = start, 0
    for _ in range(steps):
        explores = np.random.random() < epsilon
        action = np.random.randint(q.shape[1]) if explores else q[state].argmax()
        uniform, outcome = np.random.random(), 0
        while thresholds[state, action, outcome] < uniform:
            outcome += 1
        next_state, terminated = (
            next_states[state, action, outcome],
            terminates[state, action, outcome],
        )
        target = rewards[state, action, outcome] + (
            0.0 if terminated else gamma * q[next_state].max()
        )
        visits[state, action] += 1
        q[state, action] += visits[state, action] ** -power * (target - q[state, action])
        state, age = (start, 0) if terminated or age == length else (next_state, age + 1)
    return q.argmax(axis=1)


def _find_min_steps(problem, learn, seeds, max_steps=MAX_STEPS):
    """Return the first power of two at which most `seeds` reach MAX_REGRET, or None."""
    steps = 1 << 10
    while steps <= max_steps:
        failure_count = 0
        for seed in seeds:
            failure_count += not problem.compute_regret(learn(steps, seed)) <= MAX_REGRET
            if 2 * failure_count > len(seeds):
                break
        else:
            return steps
        steps *= 2
    return None


def _time_to_target(problem, learn):
    """Return the seconds to MAX_REGRET and True, or those of MAX_STEPS and False."""
    steps = _find_min_steps(problem, learn, range(1, 6))
    learn(1 << 10, 0)
    return min(measure_seconds(partial(learn, steps or MAX_STEPS, seed)) for seed in (1, 2)), bool(
        steps
    )


def time_model_method(problem):
    """`_time_to_target` for control at its defaults, on one thread."""
    call = partial(mc.control, problem.simulator, gamma=problem.gamma, threads=1)
    return _time_to_target(problem, lambda steps, seed: call(steps=steps, seed=seed).greedy)


def time_q_learning(problem):
    """The same for Q-learning, with the settings that suit `problem` best on another seed."""
    table, gamma = problem.simulator.parameters, problem.gamma
    optimistic_value = float(np.nanmax(mc.exact.control(problem.mdp, gamma=gamma).v))

    def learn(settings, steps, seed):
        return run_q_learning(table, gamma, steps, seed, *settings, 1000)

    best_settings, min_steps = (0.6, 0.3, optimistic_value), MAX_STEPS // 2
    for settings in product((0.6, 0.4, 0.8), (0.3, 0.1, 1.0), (optimistic_value, 0.0)):
        if steps := _find_min_steps(problem, partial(learn, settings), [0], min_steps // 2):
            best_settings, min_steps = settings, steps
    return _time_to_target(problem, partial(learn, best_settings))
