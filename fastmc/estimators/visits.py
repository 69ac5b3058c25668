"""The sampler interface for visits to states and actions, for `predict` and users' functions."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from ..backends.executor import Executor
from ..core.space import Space
from ..core.standard_errors import Diagnostics, SampleSummary
from ..kernels.reducers.logged import EpisodeLog
from ..kernels.reducers.visits import AccumulatorLayout
from ..kernels.stats import extremes
from ..kernels.stats.estimators import Estimator
from ..kernels.stats.updates import FixedHorizon, UpdateRule
from ..kernels.user_functions import Episode, Learner, UserFunction
from .base import Sampler, SufficientStatistics
from .sampling.accumulators import make_accumulator_layout, make_discount
from .sampling.registry import get_diagnostic_estimator
lazy from ..environments.compiler.differential_check import get_check_step_count
lazy from ..environments.compiler.user_functions import UserFunctionCode


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view of `array`. A log's arrays are read-only, so kernels compile once."""
    view = array.view()
    view.flags.writeable = False
    return view


def as_episodes(log: EpisodeLog, action_count: int, step_count: int) -> list[Episode]:
    """Return the episodes in about the first `step_count` steps of `log`, for a user's function."""
    episodes = []
    for index in range(min(int(np.searchsorted(log.offsets, step_count)), len(log.last_states))):
        steps = slice(log.offsets[index], log.offsets[index + 1])
        states, actions = np.divmod(log.steps.pairs[steps].astype(np.int64), action_count)
        next_states = np.append(states[1:], log.last_states[index])
        arrays = states, actions, log.steps.rewards[steps], log.steps.ratios[steps], next_states
        episodes.append(Episode._make([*map(as_read_only, arrays), log.gamma]))
    return episodes


class VisitSampler(Sampler):
    """The sampler of an MDP, a simulator or a log, whose episodes are sequences of steps."""

    space: Space  # As results keep it.
    off_policy: bool
    target: np.ndarray | None  # The policy's action probabilities, if it has any.
    has_model = False

    @abstractmethod
    def make_kernel_estimator(self, name: str) -> Estimator:
        """Return the kernel's form of the estimator `name`."""

    @abstractmethod
    def accumulate_visits(
        self,
        rules: list[UpdateRule],
        episodes: range,
        seed: int,
        executor: Executor,
        totals: np.ndarray,
    ) -> None:
        """Add the visits of the call's `episodes` to `totals` (rules, accumulators, fields)."""

    @abstractmethod
    def compute_visit_stderr(
        self,
        name: str,
        every_visit: bool,
        statistics: SufficientStatistics,
        summary: SampleSummary,
        executor: Executor,
    ) -> tuple[np.ndarray, Diagnostics]:
        """Return the standard error of every q and v by estimator `name`, and the diagnostics."""

    @abstractmethod
    def iterate_chunks(
        self, episode_count: int, seed: int, executor: Executor, lookahead: bool
    ) -> Iterator[EpisodeLog]:
        """Yield the episodes in order, in chunks, with ratios and the state after each truncation.

        With `lookahead` they continue past the horizon, so that late visits have complete returns.
        """

    @abstractmethod
    def get_trial_episodes(self, step_count: int) -> list[Episode]:
        """Return episodes of about `step_count` steps in all, to check a user's function on."""

    @abstractmethod
    def get_trial_key(self) -> tuple[object, ...]:
        """Return what distinguishes `get_trial_episodes` from those of other samplers."""

    @property
    def window(self) -> int | None:
        """The steps in a return, if the horizon makes them fewer than an episode's."""
        return self.horizon

    @property
    def accumulator_layout(self) -> AccumulatorLayout:
        """The layout that has an accumulator for every q and every v."""
        return make_accumulator_layout(self.space, make_discount(self.gamma, self.window))

    def make_update_rule(self, name: str, every_visit: bool) -> UpdateRule:
        """Return the rule by which estimator `name` accumulates first visits, or `every_visit`."""
        rule_type = FixedHorizon if self.window else UpdateRule
        return rule_type(self.make_kernel_estimator(name), every_visit)

    def get_required_estimators(self, name: str) -> tuple[str, str | None, str]:
        """Return the estimators for `SufficientStatistics.terms`, `.weights` and `.ess_terms`."""
        diagnoses_weights = self.off_policy and not self.has_model
        return name, get_diagnostic_estimator(name) if diagnoses_weights else None, "weighted"

    def get_accumulator_width(self, episode_count: int) -> int:
        """Return the number of fields in each accumulator, for a sample of `episode_count`."""
        accumulator_count = self.space.allowed.size + len(self.space.states)
        return extremes.count_table_fields(accumulator_count, episode_count)

    def find_undefined(self) -> np.ndarray | bool:
        """Return a mask of the accumulators whose value is undefined, whatever their visits."""
        return False

    def check_user_function(
        self, function: UserFunction[UserFunctionCode], learner: Learner | None = None
    ) -> None:
        """Compare the compiled `function` with its Python, unless that was done on these episodes.

        It is an estimator, or an update rule that changes `learner`.
        """
        code, key = function.code, self.get_trial_key()
        if step_count := get_check_step_count(code, key):
            code.check_against_python(self.get_trial_episodes(step_count), learner, key)
