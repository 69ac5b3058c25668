"""Importance-sampling estimators, update rules, and the accumulators that hold their sums."""
