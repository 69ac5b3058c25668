"""Control problems: an environment with a start, a discount and a horizon, as learners use it."""
