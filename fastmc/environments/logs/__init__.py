"""Logged episodes: the `Episodes` container, its readers, and the empirical MDP of a log.

`reader` and `arrays` load a table, `parser` validates it, and `grouping` splits it into episodes.
"""
