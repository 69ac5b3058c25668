"""The example files, and random MDPs of any size, on which nothing was tuned."""

from pathlib import Path

import numpy as np
from scipy.sparse import coo_array

import fastmc as mc

EXAMPLES = Path(__file__).parents[1] / "examples"


def make_dense_arrays(states: int, actions: int = 4) -> dict:
    """`from_arrays` arguments in which any state may follow, and episodes last about 20 steps."""
    generator = np.random.default_rng(0)
    P = generator.dirichlet(np.ones(states), (states, actions)) * 0.95
    P[..., 0] += 0.05
    return {"P": P, "R": generator.normal(size=P.shape), "terminal": [0]}


def make_sparse_arrays(states: int, actions: int = 2) -> dict:
    """As `make_dense_arrays`, with three random successors for each pair."""
    generator, pairs = np.random.default_rng(0), states * actions
    successors = generator.integers(1, states, (pairs, 4)) * [0, 1, 1, 1]
    probabilities = np.tile([0.05, 0.45, 0.3, 0.2], pairs)
    P = coo_array(
        (probabilities, (np.repeat(np.arange(pairs), 4), successors.ravel())), (pairs, states)
    )
    return {"P": P, "R": generator.normal(size=(states, actions)), "terminal": [0]}


def measure_mean_length(env: mc.MDP, policy: np.ndarray, episodes: int = 20_000) -> float:
    """Return the mean episode length of `policy`, from a sample of `episodes`."""
    return mc.simulate(env, policy, episodes=episodes, seed=0).steps / episodes
