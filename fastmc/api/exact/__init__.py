"""Exact counterparts of the sampling functions, computed from an MDP's probabilities.

No module here has the name of a function, because importing it would rebind that name.
"""

from .curves import learning_curve
from .diagnosis import Diagnosis, diagnose
from .policies import control, regret
from .returns import distribution
from .selection import best
from .values import difference, evaluate, predict

__all__ = [
    "Diagnosis",
    "best",
    "control",
    "diagnose",
    "difference",
    "distribution",
    "evaluate",
    "learning_curve",
    "predict",
    "regret",
]
