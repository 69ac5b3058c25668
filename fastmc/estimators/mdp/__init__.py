"""Samples a tabular MDP, whose model also gives the exact variance of an estimate."""
