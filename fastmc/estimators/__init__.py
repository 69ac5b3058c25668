"""Estimates the value of a fixed policy, with one adapter for each environment type.

`base` defines the interfaces. `mdp`, `simulator` and `log` implement them, and `sampling` runs the
kernels. `stopping_rule` samples one estimator to a target error, and `race` selects among several.
"""
