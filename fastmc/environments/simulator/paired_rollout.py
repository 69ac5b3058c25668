"""Samples pairs of episodes of an uncompiled simulator, with common random numbers."""

from collections.abc import Callable, Sequence

import numpy as np

from .python_rollout import BehaviorSpec, LaneRecord, PythonRollout


class PairedRollout(PythonRollout):
    """A rollout whose reward at each step is that of `first` minus that of `second`."""

    def __init__(self, first: PythonRollout, second: PythonRollout) -> None:
        behavior = BehaviorSpec(first.action_probabilities, first.ratios, 0, first.needs)
        simulator = first.simulator._replace(
            functions=first.simulator.functions | second.simulator.functions,
            generators=first.simulator.generators + second.simulator.generators,
        )
        super().__init__(simulator, behavior, first.stream, first.limits)
        self.rollouts = first, second

    def sample_lane(
        self, episode_count: int, rng: np.random.Generator, uniform: Callable[[], float]
    ) -> LaneRecord:
        lane = LaneRecord([], [], [], [], [-1] * episode_count)
        for stream_index in rng.integers(2**63, size=episode_count).tolist():
            first, second = (
                rollout.sample_lane(1, *rollout.open_streams(stream_index))
                for rollout in self.rollouts
            )
            first_rewards = self.rollouts[0].validate_rewards(first.rewards)
            second_rewards = self.rollouts[1].validate_rewards(second.rewards)
            step_count = max(len(first_rewards), len(second_rewards))
            differences = np.zeros((step_count, first_rewards.shape[1]))
            differences[: len(first_rewards)] += first_rewards
            differences[: len(second_rewards)] -= second_rewards
            lane.rewards.extend(differences)
            lane.episode_stops.append(len(lane.rewards))
            lane.truncated.append(first.truncated[0] or second.truncated[0])
        lane.pairs.extend([0] * len(lane.rewards))
        return lane

    def validate_rewards(self, rewards: Sequence[object]) -> np.ndarray:
        return np.array(rewards)  # `sample_lane` has validated both operands.
