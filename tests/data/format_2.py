"""The sweeps that fastmc 0.2.0 wrote to store-format-2.db."""

import fastmc as mc


# The names of this function and of its parameters are hashed into a stored seed and key.
def step(place, action, rng):
    return place, rng.random(), rng.random() < 0.5


def format_2_sweeps(store):
    game = mc.Blackjack()
    policy = game.stick_on(17)
    calls = [
        (mc.evaluate, {"env": game, "policy": policy}),
        (mc.predict, {"env": game, "policy": policy}),
        (mc.control, {"env": game}),
        (mc.difference, {"env": game, "a": policy, "b": game.stick_on(20)}),
        (mc.distribution, {"env": game, "policy": policy}),
        (mc.replicate, {"env": game, "policy": policy, "runs": 3}),
        (mc.evaluate, {"env": mc.Casino(decks=1, cut_card=26)}),
        (mc.evaluate, {"env": mc.Simulator(lambda rng: 0, step, 1, states=1)}),
    ]
    return [
        mc.sweep(function, {}, seed=7, store=store, episodes=1e4, **options)
        for function, options in calls
    ]
