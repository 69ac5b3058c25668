"""The inner loops of the exact solvers: dynamic programming, graph search and combinatorics."""
