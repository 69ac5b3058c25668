"""The sweeps that fastmc 0.3.0 wrote to store-0.3.0.db."""

import fastmc as mc


def run_release_0_3_sweeps(store):
    game, walk = mc.Blackjack(), mc.RandomWalk()
    policy, budget = game.stick_on(17), {"episodes": 1000}
    log, truncated_log = (mc.simulate(walk, horizon=x, seed=0, **budget) for x in (None, 9))
    calls = [
        # A seed still gives the same fields for these four.
        (mc.evaluate, {"env": game, "policy": policy} | budget),
        (mc.control, {"env": game} | budget),
        (mc.control, {"env": walk, "method": "exploring_starts"} | budget),
        (mc.evaluate, {"env": log, "estimator": "model"}),
        (mc.control, {"env": walk, "method": "model", "steps": 1000}),
        (mc.control, {"env": game, "step_size": 0.1} | budget),
        (mc.control, {"env": game, "steps": 1000}),
        (mc.control, {"env": log}),
        (mc.predict, {"env": game, "policy": policy, "step_size": 0.1} | budget),
        (mc.evaluate, {"env": truncated_log}),
    ]
    return [mc.sweep(function, {}, seed=7, store=store, **options) for function, options in calls]
