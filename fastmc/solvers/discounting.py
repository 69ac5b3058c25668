"""The effective horizon of a discount factor: the first t with gamma**t < 1e-12."""

import math

from ..kernels.step_buffer import NO_HORIZON

_NEGLIGIBLE_DISCOUNT = 1e-12


def compute_effective_horizon(gamma: float) -> int:
    """Return the number of steps after which `gamma` makes rewards negligible, or NO_HORIZON."""
    if gamma == 1:
        return NO_HORIZON
    step_count = math.log(_NEGLIGIBLE_DISCOUNT) / math.log(gamma) if gamma else 0
    # The 1e-6 exceeds libm's rounding error, so the result is the same on every platform.
    return min(math.floor(step_count + 1e-6) + 1, NO_HORIZON)
