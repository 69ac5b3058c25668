"""Ordering stock that takes two days to arrive and spoils after four.

The state is every order on its way and the stock of every age, which is far too much to list. The
policy sees only the old stock, the rest of the stock, and what is on order.
"""

from typing import NamedTuple

import fastmc as mc


class Shop(NamedTuple):
    mean_demand: float = 4.0
    price: float = 3.0
    cost: float = 1.5
    delivery: float = 3.0  # The fee for any order.


MAX_ORDER = 10  # In one order.


def reset(rng, shop):
    # Due in two days and in one, and then in stock with 4, 3, 2 and 1 days left.
    return (0, 0, 0, 0, 0, 0)


def step(state, order, rng, shop):
    later, sooner, four, three, two, one = state
    unmet = demand = rng.poisson(shop.mean_demand)
    one, unmet = max(one - unmet, 0), max(unmet - one, 0)  # The oldest sell first.
    two, unmet = max(two - unmet, 0), max(unmet - two, 0)
    three, unmet = max(three - unmet, 0), max(unmet - three, 0)
    four, unmet = max(four - unmet, 0), max(unmet - four, 0)
    profit = shop.price * (demand - unmet) - shop.cost * order - shop.delivery * (order > 0)
    return (order, later, sooner, four, three, two), profit, False


def observe(state, shop):
    later, sooner, four, three, two, one = state
    return min(later + sooner, 15), min(four + three, 12), min((two + one) // 2, 4)


def order_up_to(level):
    """The usual rule: order what brings the stock and the orders up to a level."""
    return lambda observation: min(
        max(level - observation[0] - observation[1] - 2 * observation[2], 0), MAX_ORDER
    )


shop = mc.Simulator(reset, step, MAX_ORDER + 1, observe, states=(16, 13, 5), parameters=Shop())


def compare_policies():
    """A year's profit under the best order-up-to level, and under a learned policy."""
    year = {"horizon": 365, "episodes": 1e4, "seed": 0}
    rules = [mc.evaluate(shop, order_up_to(level), **year) for level in range(6, 22)]
    learned = mc.control(shop, horizon=365, steps=1e6, seed=0)
    return max(rules, key=float), mc.evaluate(shop, learned.greedy, **year)


if __name__ == "__main__":
    print("The best rule: {}\nThe learned policy: {}".format(*compare_policies()))
