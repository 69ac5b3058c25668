"""Slow, direct implementations of what the kernels compute, written from the definitions."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from fastmc.kernels.random.alias import make_alias_sampler
from fastmc.kernels.random.streams import make_root_key

WORD_MODULUS = 2**64


class Step(NamedTuple):
    state: int
    action: int
    reward: float
    ratio: float


def split_episodes(log, target):
    """Return each episode of `log` as a list of `Step`, with importance ratios for `target`."""
    columns = zip(log.pairs, log.rewards, log.behavior_prob, strict=True)
    steps = [
        Step(*divmod(int(pair), len(log.actions)), reward, target.flat[pair] / probability)
        for pair, reward, probability in columns
    ]
    return [steps[start:stop] for start, stop in pairwise(log.offsets)]


def compute_ratio_terms(steps, estimator, gamma):
    """Return what `steps` add to the numerator and to the denominator of `estimator`."""
    rewards, products = [s.reward for s in steps], list(accumulate((s.ratio for s in steps), mul))
    if estimator == "per_decision":
        return sum(gamma**t * products[t] * rewards[t] for t in range(len(steps))), 1
    if estimator.endswith("discounting_aware"):
        weights = [gamma**t * (1 - gamma) * products[t] for t in range(len(steps) - 1)]
        weights.append(gamma ** (len(steps) - 1) * products[-1])
        numerator = sum(w * sum(rewards[: t + 1]) for t, w in enumerate(weights))
        return numerator, sum(weights) if estimator.startswith("weighted") else 1
    numerator = products[-1] * sum(gamma**t * reward for t, reward in enumerate(rewards))
    return numerator, products[-1] if estimator == "weighted" else 1


def pool_ratio_terms(terms):
    """Return the estimate and its standard error, from one (numerator, denominator) per episode."""
    numerators, denominators = np.array(terms, float).T
    if not denominators.any():
        return 0.0, math.inf
    total = denominators.sum()
    value, ess = numerators.sum() / total, total**2 / (denominators**2).sum()
    squares = ((numerators - value * denominators) ** 2).sum()
    return value, math.sqrt(squares * ess / (ess - 1)) / total if ess > 1 else math.inf


def evaluate(episodes, estimator, gamma):
    """Return the value of the start and its standard error."""
    return pool_ratio_terms([compute_ratio_terms(steps, estimator, gamma) for steps in episodes])


def predict(episodes, estimator, gamma, visits):
    """Return (value, stderr, visit count) for each visited state and (state, action)."""
    terms, counts = defaultdict(list), defaultdict(int)
    for steps in episodes:
        sums = {}
        for t, step in enumerate(steps):
            q_steps = [step._replace(ratio=1.0), *steps[t + 1 :]]
            for key, suffix in (step.state, steps[t:]), ((step.state, step.action), q_steps):
                if visits == "every" or key not in sums:
                    term = compute_ratio_terms(suffix, estimator, gamma)
                    sums[key] = np.add(sums.get(key, 0), term)
                    counts[key] += 1
        for key, term in sums.items():
            terms[key].append(term)
    return {key: (*pool_ratio_terms(terms[key]), counts[key]) for key in terms}


def compute_incremental_q(episodes, gamma):
    """Return q by incremental off-policy prediction: Sutton and Barto, section 5.6."""
    q, total_weights = defaultdict(float), defaultdict(float)
    for steps in episodes:
        return_, weight = 0.0, 1.0
        for state, action, reward, ratio in reversed(steps):
            return_ = gamma * return_ + reward
            total_weights[state, action] += weight
            q[state, action] += weight / total_weights[state, action] * (return_ - q[state, action])
            weight *= ratio
            if weight == 0:
                break
    return q


def compute_weighted_per_decision(episodes, gamma):
    """Return the weighted per-decision estimate. Finished episodes are padded with reward 0."""
    value, weights = 0.0, [1.0] * len(episodes)
    for t in range(max(map(len, episodes))):
        current = [steps[t] if t < len(steps) else Step(0, 0, 0.0, 1.0) for steps in episodes]
        weights = [weight * step.ratio for weight, step in zip(weights, current, strict=True)]
        value += gamma**t * np.average([step.reward for step in current], weights=weights)
    return value


def compute_doubly_robust(episodes, target, q, gamma):
    """Return the doubly robust estimate of the value of `target`, with the model `q`."""

    def compute_term(steps):
        if not steps:
            return 0.0
        state, action, reward, ratio = steps[0]
        td_error = reward + gamma * compute_term(steps[1:]) - q[state, action]
        return target[state] @ q[state] + ratio * td_error

    return np.mean([compute_term(steps) for steps in episodes])


def splitmix(seed, position):
    """Return output `position` of SplitMix64 started at `seed`."""
    word = (seed + (position + 1) * 0x9E3779B97F4A7C15) % WORD_MODULUS
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % WORD_MODULUS
    word = (word ^ word >> 27) * 0x94D049BB133111EB % WORD_MODULUS
    return word ^ word >> 31


def xoroshiro(a, b):
    """Yield the outputs of xoroshiro128++ from the state (`a`, `b`)."""

    def rotate_left(word, bits):
        return (word << bits | word >> 64 - bits) % WORD_MODULUS

    while True:
        yield (rotate_left((a + b) % WORD_MODULUS, 17) + a) % WORD_MODULUS
        b ^= a
        a, b = rotate_left(a, 49) ^ b ^ (b << 21) % WORD_MODULUS, rotate_left(b, 28)


class ControlStream:
    """The random draws of `mc.control` when it samples one episode at a time."""

    def __init__(self, seed):
        self.bits = xoroshiro(*(splitmix(splitmix(int(k), 0), 2**63) for k in make_root_key(seed)))
        self.next_start = next(self.bits), next(self.bits)

    def begin_episode(self):
        """Return the bits for the start and the first outcome, drawn one episode in advance."""
        start, self.next_start = self.next_start, (next(self.bits), next(self.bits))
        return start

    def sample_bernoulli(self, probability):
        return next(self.bits) >> 11 < probability * 2**53

    def sample_index(self, probabilities, bits=None):
        row = make_alias_sampler(np.array([0, len(probabilities)]), np.array(probabilities))
        bits = next(self.bits) if bits is None else bits
        slot = bits >> int(row.shifts[0])
        return slot if bits < int(row.thresholds[slot]) else int(row.aliases[slot])


def control(env, method, episodes, seed, *, gamma, epsilon, greedy, behavior=None):
    """Return q, NaN where untried, and the greedy actions: Sutton and Barto, 5.3, 5.4 and 5.7."""
    stream, greedy, action_count = ControlStream(seed), list(greedy), len(env.actions)
    q, total_weights = np.zeros(env.allowed.shape), np.zeros(env.allowed.shape)
    exploration, epsilon = (env.uniform_policy(), epsilon) if behavior is None else (behavior, 1)

    def sample_action(state):
        if method == "exploring_starts":
            return greedy[state], 1.0
        explores = stream.sample_bernoulli(epsilon)
        action = stream.sample_index(exploration[state]) if explores else greedy[state]
        is_greedy = action == greedy[state]
        return action, epsilon * exploration[state, action] + (1 - epsilon) * is_greedy

    def sample_episode():
        start_bits, bits = stream.begin_episode()
        if method == "exploring_starts":
            pair = stream.sample_index(np.repeat(~env.terminal, action_count) * 1.0, start_bits)
            (state, action), probability = divmod(pair, action_count), 1.0
        else:
            state = stream.sample_index(env.start, start_bits)
            action, probability = sample_action(state)
        while True:
            outcomes = env.outcomes(env.states[state], env.actions[action])
            index = stream.sample_index([outcome[0] for outcome in outcomes], bits)
            _, next_state, reward, terminated = outcomes[index]
            yield state, action, reward, probability
            if terminated:
                return
            state, bits = env.index(next_state), None
            action, probability = sample_action(state)

    for _ in range(episodes):
        steps, return_, weight = list(sample_episode()), 0.0, 1.0
        for t, (state, action, reward, probability) in reversed(list(enumerate(steps))):
            return_ = gamma * return_ + reward
            if method == "off_policy" or (state, action) not in [step[:2] for step in steps[:t]]:
                total_weights[state, action] += weight
                step_size = weight / total_weights[state, action]
                q[state, action] += step_size * (return_ - q[state, action])
                if q[state].max() > q[state, greedy[state]]:
                    greedy[state] = int(q[state].argmax())
            if method == "off_policy":
                if action != greedy[state]:
                    break
                weight /= probability
    return np.where(total_weights > 0, q, np.nan), greedy
