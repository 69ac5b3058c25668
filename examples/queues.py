"""Sending jobs to three servers of unequal speed, whose service times are continuous.

The state holds the work left on each job in service, so no table could list it. The policy sees
only the lengths of the queues. Each step is one arrival, and costs the waiting until the next.
"""

import numpy as np

import fastmc as mc

SPEEDS, ARRIVAL_RATE, LENGTH_COUNT = np.array([1.0, 0.4, 0.1]), 1.0, 8


def sample_job_size(rng):
    return rng.gamma(2.0, 0.5)


def reset(rng):
    return np.zeros(3, np.int64), np.zeros(3)


def step(state, server, rng):
    jobs, work = state
    if jobs[server] == 0:
        work[server] = sample_job_size(rng)
    jobs[server] += 1
    gap, waited = rng.exponential(1 / ARRIVAL_RATE), 0.0
    for index in range(3):
        remaining = gap
        while jobs[index] > 0 and remaining > 0:
            served = min(remaining, work[index] / SPEEDS[index])
            waited, remaining = waited + jobs[index] * served, remaining - served
            work[index] -= served * SPEEDS[index]
            if remaining > 0:
                jobs[index] -= 1
                work[index] = sample_job_size(rng)
    return (jobs, work), -waited, False


def observe(state):
    jobs = state[0]
    return (
        min(jobs[0], LENGTH_COUNT - 1),
        min(jobs[1], LENGTH_COUNT - 1),
        min(jobs[2], LENGTH_COUNT - 1),
    )


def shortest_queue(lengths):
    """The usual rule. A tie goes to the faster server."""
    return lengths.index(min(lengths))


servers = mc.Simulator(reset, step, 3, observe, states=(LENGTH_COUNT,) * 3)


def compare_policies():
    """The waiting over 1,000 arrivals under the shortest queue, and under a learned policy."""
    learned = mc.control(servers, horizon=1000, steps=1e6, seed=0)
    policies = shortest_queue, learned.greedy
    return [mc.evaluate(servers, p, horizon=1000, episodes=2000, seed=0) for p in policies]


if __name__ == "__main__":
    print("The shortest queue: {}\nThe learned policy: {}".format(*compare_policies()))
