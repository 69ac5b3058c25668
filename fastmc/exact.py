"""Exact counterparts of the sampling functions, computed from an MDP's probabilities."""

from .api.exact import *  # noqa: F403
from .api.exact import __all__ as __all__
