"""The sweeps that fastmc 0.1.0 wrote to store-format-1-mixed.db."""

import fastmc as mc


def mixed_sweeps(store):
    game = mc.Blackjack()
    jackpot = mc.MDP.from_step(
        lambda *_: [(1e-7, 0, 1e8, True), (1 - 1e-7, 0, 0, True)], start=0, actions=1
    )
    lock = mc.MDP.from_step(
        lambda s, a: [(1, s + 1, a and s == 4, not a or s == 4)], start=0, actions=2
    )
    calls = [
        (mc.evaluate, {"env": jackpot, "policy": [0]}),
        (mc.evaluate, {"env": game, "policy": game.stick_on(20)}),
        (mc.predict, {"env": jackpot, "policy": [0]}),
        (mc.control, {"env": game, "episodes": 1e6}),
        (mc.control, {"env": lock, "initial": [0] * 5, "batch": 2000}),
    ]
    tables = (
        mc.sweep(function, {}, seed=7, store=store, **{"episodes": 1e5} | x)
        for function, x in calls
    )
    return [[result.to_dict() for result in table.result] for table in tables]
