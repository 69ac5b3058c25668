"""`Simulator`, an environment defined by user functions, with its fingerprints and Python rollouts.

Compilation of the functions is in `environments.compiler`, which this package does not import.
"""
