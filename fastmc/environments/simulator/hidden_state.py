"""Rejects `start=` for Python functions that keep part of the state outside the value they pass.

With a start, `reset` is not called, so anything else that it sets would be stale.
"""

from collections import deque
from contextlib import suppress
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from ...backends.episode_source import NO_RATIOS, PILOT_KEY
from ...core.hashing import compute_fingerprint
from ...kernels.step_buffer import StepLimits
from .fingerprints import fingerprint_objects
from .parameters import iterate_stable_values
from .python_rollout import BehaviorSpec, PythonFunctions, PythonRollout

_CHECK_EPISODES, _CHECK_STEPS = 4, 64
_passed_checks: deque[tuple[str, int]] = deque(maxlen=256)


class _Call(NamedTuple):
    """The arguments of one call of `step`, and a digest of its result."""

    state: object
    action: object
    stream_index: int
    result_digest: str


def _make_error(cause: str) -> ValueError:
    return ValueError(
        f"start= replaces reset, but {cause}, as with a stateful object. Keep all that step reads "
        "in the state, or begin the episodes at the start in reset"
    )


def _call_reset(rollout: PythonRollout, rng: np.random.Generator) -> None:
    with suppress(Exception):  # A simulator that always gets a start needs no working reset.
        rollout.simulator.functions["reset"](rng, *rollout.simulator.parameters)


def _check_reset(rollout: PythonRollout) -> None:
    """Raise ValueError if `reset` mutates an object that the other functions reference."""
    readers = [
        function for role, function in rollout.simulator.functions.items() if role != "reset"
    ]
    for is_cache_filled in False, True:
        for stream_index in range(_CHECK_EPISODES):
            initial_digest = is_cache_filled and fingerprint_objects(readers).digest
            rng, uniform = rollout.open_streams(stream_index)
            _call_reset(rollout, rng)
            if is_cache_filled and fingerprint_objects(readers).digest != initial_digest:
                raise _make_error("reset changes an object that step uses")
            rollout.sample_lane(1, rng, uniform)


def _check_step(rollout: PythonRollout) -> None:
    """Raise ValueError if the results of `step` change when its calls are replayed in reverse."""
    step = rollout.functions["step"]
    calls: list[_Call] = []

    def call_step(state: object, action: object, stream_index: int) -> tuple[object, str]:
        result = step(deepcopy(state), action, rollout.open_streams(stream_index)[0])
        return result, compute_fingerprint(*iterate_stable_values(result))

    def record_step(state: object, action: object, rng: np.random.Generator) -> object:
        result, digest = call_step(state, action, len(calls))
        calls.append(_Call(deepcopy(state), action, len(calls), digest))
        return result

    rollout.functions["step"] = record_step
    for stream_index in range(_CHECK_EPISODES):
        rng, uniform = rollout.open_streams(stream_index)
        _call_reset(rollout, rng)
        rollout.sample_lane(1, rng, uniform)
    for state, action, stream_index, digest in reversed(calls):
        try:
            is_repeatable = call_step(state, action, stream_index)[1] == digest
        except Exception as error:
            raise _make_error("step fails when it is given an earlier state") from error
        if not is_repeatable:
            raise _make_error("step gave two results for the same state, action and draws")


def check_state_is_complete(
    simulator: PythonFunctions, action_probabilities: np.ndarray, limits: StepLimits, digest: str
) -> None:
    """Raise ValueError if `simulator`, whose functions have this `digest`, have hidden state.

    A few episodes are sampled from its start, under `action_probabilities` (states, actions) and
    `limits`.
    """
    step_count = min(limits.horizon, _CHECK_STEPS)
    if (digest, step_count) not in _passed_checks:
        behavior = BehaviorSpec(action_probabilities[None], NO_RATIOS, 0)
        rollout = PythonRollout(
            simulator, behavior, (PILOT_KEY, 0), StepLimits(step_count, step_count)
        )
        with rollout.isolate_calls():
            _check_reset(rollout)
            _check_step(rollout)
        _passed_checks.append((digest, step_count))
