"""The v and q of one online run, and the calls that apply its update rule to them."""

import numpy as np

from ...backends.supervisor import Supervisor
from ...estimators.visits import VisitSampler
from ...kernels.compiler.jit import specialize_kernel
from ...kernels.reducers.logged import EpisodeLog
from ...kernels.reducers.online import (
    ConstantStepRule,
    OnlineRule,
    UpdateState,
    UserEpisodeRule,
    UserStepRule,
    learn_from_log,
)
from ...kernels.stats.updates import Discount
from ...kernels.user_functions import CallbackContext, Learner, Step
from ..update_options import UpdateOptions


class OnlineValues:
    """Values that the user's rule in `options`, or else `default_rule`, updates in place.

    Attributes:
        visits: (states, actions), every visit so far. A user's rule cannot change it.
        totals: the steps of all the episodes so far, and the sum of their returns.
        episode_count: the episodes so far.
    """

    def __init__(
        self, options: UpdateOptions, discount: Discount, default_rule: ConstantStepRule
    ) -> None:
        function = options.user_rule
        self.options = options
        self.code = code = None if function is None else function.code
        self.supervisor = Supervisor(None, bool(code and code.may_hang))
        self.v, self.q = options.make_initial_values()
        self.rule: OnlineRule = default_rule
        self.reads_next_action = False
        if code is not None and code.role == "on_step":
            off_policy = not default_rule.rule.estimator.on_policy
            self.reads_next_action = code.reads_next_action
            self.rule = UserStepRule(off_policy, code.reads_next_action, function)
        elif function is not None:
            self.rule = UserEpisodeRule(function)
        self.totals = np.zeros(2)
        self.visits = np.zeros(self.q.shape, np.int64)
        self.episode_count = 0
        self._state = UpdateState(
            context=CallbackContext(self.q.shape[1], discount.gamma, self.supervisor.signals),
            discount=discount,
            v=self.v,
            q=self.q,
            visits=self.visits.copy() if code and code.writes_visits else self.visits,
            step_sizes=np.empty(0),
            index_scratch=np.empty((3, 0), np.int64),
            remaining_visits=np.zeros(self.q.size + len(self.v), np.int32),
            totals=self.totals,
        )

    def check_user_rule(self, sampler: VisitSampler) -> None:
        """Check a user's compiled rule against its Python, on the episodes of `sampler`."""
        if self.options.user_rule is not None:
            arrays = self.v.copy(), self.q.copy(), self.visits.copy()
            learner = Learner(*arrays, sampler.gamma, self.options.step_size.get_value(1))
            sampler.check_user_function(self.options.user_rule, learner)

    def get_update_state(self, step_sizes: np.ndarray, max_length: int) -> UpdateState:
        """Return the kernel's state, for episodes of up to `max_length` steps with `step_sizes`."""
        if self._state.index_scratch.shape[1] < max_length:
            self._state = self._state._replace(index_scratch=np.empty((3, max_length), np.int64))
        return self._state._replace(step_sizes=step_sizes)

    def learn_episodes(
        self, log: EpisodeLog, first: int, step_sizes: np.ndarray, max_length: int
    ) -> None:
        """Update on one episode of `log` for each of `step_sizes`, from the index `first`."""
        kernel = specialize_kernel(learn_from_log, self.rule)
        state = self.get_update_state(step_sizes, max_length)
        self.supervisor.run(lambda: kernel(state, log, self.visits.ravel(), first))
        self.episode_count += len(step_sizes)

    def learn_step(
        self,
        pair: int,
        reward: float | tuple[float, ...],
        ratio: float,
        next_state: int,
        next_action: int,
        step_size: float,
    ) -> None:
        """Call `on_step` in Python, unless it reads a `next_action` that was not drawn (-1)."""
        assert self.code is not None
        state, action = divmod(pair, self.q.shape[1])
        self.visits.flat[pair] += 1
        if next_state < 0 or next_action >= 0 or not self.reads_next_action:
            reward = float(np.ravel(reward)[0])
            step = Step(state, action, reward, ratio, next_state, next_action)
            visits, gamma = self._state.visits, self._state.context.gamma
            learner = Learner(self.v, self.q, visits, gamma, step_size)
            self.code.functions["on_step"](learner, step)

    def find_learned(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the entries of `v` and `q` that were visited or that the rule changed."""
        initial, visited = self.options.make_initial_values(), self.visits > 0
        return visited.any(axis=1) | (self.v != initial.v), visited | (self.q != initial.q)

    def check_finite(self) -> None:
        """Raise ValueError if a value has diverged to NaN or infinity."""
        space = self.options.space
        is_invalid = ~np.isfinite(self.v) | (~np.isfinite(self.q) & space.allowed).any(axis=1)
        if is_invalid.any():
            state = space.get_state_labels(is_invalid)[0]
            raise ValueError(
                f"after {self.episode_count:,} episodes, a value of state {state!r} is "
                "NaN or infinite; check the update, or use a smaller step_size"
            )


def make_training_fields(checkpoints: np.ndarray, totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return a curve's steps and mean returns, from the `totals` (checkpoints, 2) at each count."""
    episode_counts = np.diff(checkpoints, prepend=0)
    returns = np.diff(totals[:, 1], prepend=0) / np.where(episode_counts, episode_counts, np.nan)
    return {"curve_steps": totals[:, 0].astype(np.int64), "curve_returns": returns}
