"""Control by the model method."""

from statistics import geometric_mean, median

import numpy as np
import pytest

import fastmc as mc
from examples import perishable, queues
from problems import control_families

from . import q_learning_baseline
from .timing import format_duration

SEEDS = range(10)
MEMBERS = [
    (control_families.make_river, 6),
    (control_families.make_river, 30, 0.99),
    (control_families.make_deep_sea, 10),
    (control_families.make_deep_sea, 50),
    (control_families.make_garnet, 200),
    (control_families.make_garnet, 2500),
    (control_families.make_forest, 10),
    (control_families.make_forest, 50, 0.02),
    (control_families.make_admission, 15),
    (control_families.make_admission, 200),
    (control_families.make_pig, 20),
    (control_families.make_pig, 50),
    (control_families.make_windy_gridworld,),
    (control_families.make_maze, 10),
    (control_families.make_maze, 30),
    (control_families.make_pricing, 5, 20),
    (control_families.make_pricing, 24, 100),
    (control_families.make_reservoir, 20),
    (control_families.make_reservoir, 48, 52),
    (control_families.make_duel, 10),
    (control_families.make_duel, 50),
]
HIDDEN = {
    "the perishable shop": (lambda: (perishable.shop, 365), 1270),
    "the queues": (lambda: (queues.servers, 1000), -2600),
    "the pole": (control_families.make_cart_pole, 450),
    "the car": (control_families.make_mountain_car, -140),
}


def learn(bench, env, seeds=SEEDS, **call):
    """A solution from each seed."""
    mc.control(env, **call | {"steps": 1e4})
    remaining_seeds, solutions = iter(seeds), []
    bench.run(
        lambda: solutions.append(mc.control(env, seed=next(remaining_seeds), **call)), len(seeds)
    )
    return solutions


@pytest.mark.parametrize("member", MEMBERS, ids=lambda x: f"{x[0].__name__}{x[1:]}")
def test_families(bench, member):
    problem = member[0](*member[1:])
    bench.row["Task"] = (
        f"{member[0].__name__.removeprefix('make_')}, {len(problem.simulator.states):,} states"
    )
    solutions = learn(bench, problem.simulator, gamma=problem.gamma, steps=1e6)
    regrets = np.abs([problem.compute_regret(x.greedy) for x in solutions])
    best, rows = mc.exact.control(problem.mdp, gamma=problem.gamma), np.array(problem.mdp.states)
    losses = []
    for result in solutions:
        decided = ~result.in_doubt[rows] & result.q_visits[rows].any(axis=1)
        losses += list((best.v - best.q[np.arange(len(rows)), result.greedy[rows]])[decided])
    wrong = np.count_nonzero(np.array(losses) > 0.01 * np.ptp(best.v)) / max(len(losses), 1)
    bench.row |= {
        "Median": f"regret {median(regrets):.2%}",
        "Worst": f"{regrets.max():.2%}",
        "Undecided": f"{np.mean([len(x.undecided) for x in solutions]) / len(rows):.0%}",
        "Decided, but 1% worse": f"{wrong:.1%}",
    }
    bench.record_target(
        "1%, 3%, 1%", median(regrets) <= 0.01 and regrets.max() <= 0.03 and wrong <= 0.01
    )


@pytest.mark.parametrize("steps", [1e6, 1e7])
@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_state(bench, name, steps):
    (env, horizon), min_value = HIDDEN[name][0](), HIDDEN[name][1]
    bench.row["Task"] = name + ", ten times the steps" * (steps > 1e6)
    solutions = learn(bench, env, horizon=horizon, steps=steps)
    call = {"horizon": horizon, "episodes": 500, "seed": 0}
    values = [mc.evaluate(env, x.greedy, **call).value for x in solutions]
    bench.row |= {"Median": f"value {median(values):,.0f}", "Worst": f"{min(values):,.0f}"}
    bench.record_target(f"{min_value:,}", median(values) >= min_value)


def step_scatter(position, action, rng, sizes):
    (states,) = sizes
    next_state = (position * 31 + action * 1009 + rng.integers(3) * 7919) % states
    return next_state, (position * 7 + action * 3) % 11 / 10, False


@pytest.mark.parametrize(("pairs", "steps"), [(10_000, 1e6), (100_000, 1e7), (1_000_000, 1e8)])
def test_size(bench, pairs, steps):
    states = pairs // 4 + 1
    env = mc.Simulator(lambda rng, _: 0, step_scatter, 4, states=states, parameters=(states,))
    bench.row["Task"] = f"{pairs:,} pairs, {steps:,.0f} steps"
    learn(bench, env, range(3 if steps < 1e8 else 1), gamma=0.99, steps=steps)
    bench.row["Median"] = format_duration(median(bench.times))
    limit = 0.3 * steps / 1e6
    bench.record_target(format_duration(limit), median(bench.times) <= limit)


@pytest.mark.parametrize("size", ["smallest", "largest"])
def test_beside_q_learning(bench, size):
    """`MEMBERS` lists each family from its smallest member to its largest."""
    members = {member[0]: member for member in (MEMBERS if size == "largest" else MEMBERS[::-1])}
    ratios = {}

    def time_all():
        for family, *arguments in members.values():
            problem = family(*arguments)
            timing, baseline_timing = (
                q_learning_baseline.time_model_method(problem),
                q_learning_baseline.time_q_learning(problem),
            )
            ratios[family.__name__.removeprefix("make_")] = baseline_timing[0] / timing[0]
            print(family.__name__, arguments, "fastmc:", timing, "Q-learning:", baseline_timing)

    bench.run(time_all, 1)
    mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    bench.row |= {
        "Task": f"each family's {size}: Q-learning's time to 1% regret, over ours",
        "Median": f"geometric mean {mean:.2g}",
        "Worst": f"{ratios[worst]:.2g}, on {worst}",
    }
    bench.record_target("2", mean >= 2)
