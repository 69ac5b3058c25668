"""Runs the reducer kernels on an `EpisodeSource`, and merges their outputs in block order."""
