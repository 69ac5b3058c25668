"""Online learning, with a constant step size or a user-defined update rule."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline, subroutine
from ..compiler.static import Static
from ..simd.memory import flat_view
from ..sources.sequential import ActionValues, ControlJob, StepCallback, Workspace
from ..stats.estimators import Suffix
from ..stats.moments import Term
from ..stats.scaled import to_float
from ..stats.updates import Discount, Span, Steps, UpdateRule
from ..step_buffer import MAX_STEPS, MAX_STEPS_EXCEEDED, SequentialSampler, StepLimits
from ..user_functions import (
    ON_STEP,
    UPDATE,
    CallbackContext,
    Learner,
    Step,
    UserFunction,
    call_user_function,
    record_error,
    should_stop,
)
from .logged import EpisodeLog, get_episode_span
from .sequential import MAX_STEPS_PER_CALL


class UpdateState(NamedTuple):
    """The learned values, and the parameters and scratch memory of their updates."""

    context: CallbackContext
    discount: Discount  # With a window, a truncation at the horizon completes the episode.
    v: np.ndarray  # (states,)
    q: np.ndarray  # (states, actions)
    visits: np.ndarray  # A user's rule sees it as `learner.visits`.
    step_sizes: np.ndarray  # One for each episode of a call.
    index_scratch: np.ndarray  # For `UserFunction.make_episode`.
    remaining_visits: np.ndarray  # (pairs + states,): those in the episode's unprocessed part.
    totals: np.ndarray  # (2,): the steps of all episodes so far, and the sum of their returns.


class GreedyPolicy(NamedTuple):
    """Action values and their greedy policy."""

    q: np.ndarray  # (pairs,)
    greedy: np.ndarray  # (states,) uint32: each state's greedy pair.


class _OnlineLearner(NamedTuple):
    """A `GreedyPolicy` for a sampler, with what its `UserStepRule` callback needs."""

    q: np.ndarray
    greedy: np.ndarray
    update_state: UpdateState
    step_size: float


@dataclass(frozen=True)
class OnlineRule(Static):
    """An update of `UpdateState` in place."""

    is_per_step = False

    @inline
    def update_on_logged_step(
        self, state: UpdateState, steps: Steps, span: Span, time: Index, step_size: float
    ) -> None:
        """Handle the logged step at `time`, before `update_on_episode` receives its episode."""

    def update_on_episode(
        self, state: UpdateState, steps: Steps, span: Span, step_size: float
    ) -> None:
        """Handle the finished episode at `span` of `steps`."""
        raise NotImplementedError


@dataclass(frozen=True)
class UserEpisodeRule(OnlineRule):
    """Calls the user's `update` after each episode."""

    function: UserFunction

    @inline
    def update_on_episode(
        self, state: UpdateState, steps: Steps, span: Span, step_size: float
    ) -> None:
        context = state.context
        learner = Learner(state.v, state.q, state.visits, context.gamma, step_size)
        episode = self.function.make_episode(context, steps, span, state.index_scratch)
        if not should_stop(context.signals):
            error_code = call_user_function(self.function, UPDATE, (learner, episode))[1]
            record_error(context.signals, error_code)


@inline
def _split_pair(pair: Index, action_count: int) -> tuple[Index, Index]:
    """Return the state index and the action index of `pair`."""
    state_index = np.int64(np.uint32(pair) // np.uint32(action_count))
    return state_index, np.int64(pair) - state_index * action_count


@dataclass(frozen=True)
class UserStepRule(StepCallback, OnlineRule):
    """Calls the user's `on_step`: from a sampler as it steps, or for each step of a log."""

    function: UserFunction | None = None
    is_per_step = True

    @inline
    def call_on_step(
        self,
        state: UpdateState,
        steps: Steps,
        time: Index,
        successor: tuple[Index, Index],
        step_size: float,
    ) -> None:
        """Pass the step at `time` to `function`. `successor` is (next_state, next_action)."""
        context = state.context
        state_index, action = _split_pair(np.uint32(steps.pairs[time]), context.action_count)
        step = Step(
            state_index,
            action,
            steps.rewards[time],
            steps.ratios[time] if self.off_policy else 1.0,
            np.int64(successor[0]),
            np.int64(successor[1]),
        )
        learner = Learner(state.v, state.q, state.visits, context.gamma, step_size)
        if not should_stop(context.signals):
            error_code = call_user_function(self.function, ON_STEP, (learner, step))[1]
            record_error(context.signals, error_code)

    @inline
    def update_on_logged_step(
        self, state: UpdateState, steps: Steps, span: Span, time: Index, step_size: float
    ) -> None:
        if np.int64(time) + 1 < span.stop:
            successor = _split_pair(steps.pairs[np.int64(time) + 1], state.context.action_count)
            self.call_on_step(state, steps, time, successor, step_size)

    @inline
    def before_action(  # type: ignore[override]
        self, learner: _OnlineLearner, steps: Steps, time: Index, next_state: Index
    ) -> None:
        if not self.reads_next_action:
            successor = np.int64(next_state), -1
            self.call_on_step(learner.update_state, steps, time, successor, learner.step_size)

    @inline
    def after_action(  # type: ignore[override]
        self, learner: _OnlineLearner, steps: Steps, time: Index, next_pair: Index
    ) -> None:
        if self.reads_next_action:
            successor = _split_pair(next_pair, learner.update_state.context.action_count)
            self.call_on_step(learner.update_state, steps, time, successor, learner.step_size)

    @inline
    def update_on_episode(
        self, state: UpdateState, steps: Steps, span: Span, step_size: float
    ) -> None:
        """Pass the last step to `function`, unless it needs an action after a truncation."""
        if not (span.truncated and self.reads_next_action):
            successor = np.int64(span.next_state), -1
            self.call_on_step(state, steps, np.uint64(span.stop - 1), successor, step_size)


@dataclass(frozen=True)
class ConstantStepRule(OnlineRule):
    """Constant-alpha Monte Carlo: v += step_size * (G - v). Sutton and Barto, section 6.1."""

    rule: UpdateRule
    is_control: bool  # Whether only q is learned, and a truncation bootstraps from max q.

    @inline
    def step_toward(self, value: float, term: Term, step_size: float) -> float:
        """Return `value` moved toward `term`.

        The term's weight multiplies the odds of `step_size`, so that no update overshoots.
        """
        if not self.rule.estimator.on_policy:
            weight = to_float(term.weight, term.exponent, self.rule.estimator.scaled) * step_size
            step_size = 0.0 if weight == 0.0 else 1 / (1 + (1 - step_size) / weight)
        return value + step_size * (term.value - value) if step_size else value

    @inline
    def update_on_episode(
        self, state: UpdateState, steps: Steps, span: Span, step_size: float
    ) -> None:
        """Update the visited values. A truncated episode bootstraps from its next state."""
        rule, pair_visits = self.rule, state.remaining_visits
        action_count = state.context.action_count
        estimator = rule.estimator
        next_value = 0.0
        if span.truncated:
            next_value = (
                state.q[span.next_state, 0] if self.is_control else state.v[span.next_state]
            )
            for next_action in range(action_count if self.is_control else 0):
                next_value = max(next_value, state.q[span.next_state, next_action])
        v_suffix = Suffix(next_value, 1.0, 0.0)
        state_visits = pair_visits[state.q.size :]
        for step in range(span.start, span.start if rule.every_visit else span.stop):
            pair_visits[steps.pairs[step]] += 1
            state_visits[steps.pairs[step] // np.uint32(action_count)] += 1
        for step in range(span.stop - 1, span.start - 1, -1):
            pair = steps.pairs[np.uint64(step)]
            state_index, action = pair // np.uint32(action_count), pair % np.uint32(action_count)
            q_suffix = rule.compute_q_suffix(state.discount, v_suffix, steps, step, span.stop)
            v_suffix = estimator.apply_ratio(q_suffix, steps.ratios[np.uint64(step)])
            if not rule.every_visit:
                pair_visits[pair] -= 1
                state_visits[state_index] -= 1
            if step >= span.recorded_stop:
                continue
            if pair_visits[pair] == 0:
                state.q[state_index, action] = self.step_toward(
                    state.q[state_index, action], estimator.make_term(q_suffix), step_size
                )
            if state_visits[state_index] == 0 and not self.is_control:
                state.v[state_index] = self.step_toward(
                    state.v[state_index], estimator.make_term(v_suffix), step_size
                )


@inline
def _add_to_totals(state: UpdateState, steps: Steps, span: Span) -> None:
    """Add the length and the return of `span` to `state.totals`. A window limits the return."""
    stop = (
        min(span.stop, span.start + state.discount.window) if state.discount.window else span.stop
    )
    total = 0.0
    for step in range(stop - 1, span.start - 1, -1):
        total = steps.rewards[np.uint64(step)] + state.context.gamma * total
    state.totals[0] += span.stop - span.start
    state.totals[1] += total


@inline
def learn_from_log(
    rule: OnlineRule,
    state: UpdateState,
    log: EpisodeLog,
    visit_counts: np.ndarray,
    first_episode: int,
) -> None:
    """Apply `rule` to one episode of `log` per step size, and update `visit_counts` (pairs,)."""
    for index in range(len(state.step_sizes)):
        span = get_episode_span(log, first_episode + index)
        step_size = state.step_sizes[index]
        for step in range(np.uint64(span.start), np.uint64(min(span.stop, span.recorded_stop))):
            visit_counts[log.steps.pairs[step]] += 1
            rule.update_on_logged_step(state, log.steps, span, step, step_size)
        rule.update_on_episode(state, log.steps, span, step_size)
        _add_to_totals(state, log.steps, span)


class EpisodeChunk(NamedTuple):
    """Consecutive episodes of a run, and the arrays that receive its learning curve."""

    first_episode: int
    epsilons: np.ndarray  # One for each episode.
    max_steps: float  # The run's step budget. The episode that reaches it is truncated there.
    warm_up_steps: int  # Charged to each episode, for the unrecorded steps before its start.
    checkpoints: np.ndarray  # The remaining episode counts at which to record the curve.
    greedy: np.ndarray  # (checkpoints, states)
    totals: np.ndarray  # (checkpoints, 2)


class Progress(NamedTuple):
    """What one call sampled of an `EpisodeChunk`."""

    episode_count: int
    truncation_count: int  # Or MAX_STEPS_EXCEEDED.
    last_length: int
    last_truncated: bool


@inline
def get_step_limit(chunk: EpisodeChunk, step_count: float, horizon: int) -> int:
    """Return the maximum length of the next episode, after `step_count` steps of the run."""
    return int(min(float(horizon), chunk.max_steps - step_count - chunk.warm_up_steps))


@inline
def make_span(
    limits: StepLimits, step_limit: int, window: int, length: int, next_state: Index
) -> Span:
    """Describe an episode of `length` steps, truncated in `next_state` or else terminated (-1).

    With a `window`, a truncation completes the episode, unless the step budget caused it through a
    `step_limit` below the horizon. Then the last `window - 1` visits have no complete return.
    """
    truncated = bool(next_state >= 0) and (window == 0 or length == step_limit < limits.horizon)
    recorded_stop = limits.recorded_steps
    if truncated and recorded_stop < limits.horizon:
        recorded_stop, truncated = max(min(recorded_stop, length - window + 1), 0), False
    return Span(0, recorded_stop, length, truncated, np.int64(next_state) if truncated else -1)


@inline
def record_checkpoint(
    chunk: EpisodeChunk, index: int, policy: ActionValues, totals: np.ndarray, action_count: int
) -> None:
    """Write `totals` and the greedy actions to checkpoint `index`, without changing `policy`."""
    chunk.totals[index, 0], chunk.totals[index, 1] = totals[0], totals[1]
    for state in range(len(policy.greedy)):
        best_pair: Index = np.int64(policy.greedy[state])
        for pair in range(state * action_count, (state + 1) * action_count):
            best_pair = pair if policy.q[pair] > policy.q[best_pair] else best_pair
        chunk.greedy[index, state] = best_pair - state * action_count


@dataclass(frozen=True)
class OnlineControl(Static):
    """Alternates an episode from `sampler` with an update by `rule`."""

    sampler: SequentialSampler
    rule: OnlineRule
    off_policy: bool

    @subroutine
    def run_chunk(
        self,
        job: ControlJob,
        state: UpdateState,
        greedy: np.ndarray,
        workspace: Workspace,
        chunk: EpisodeChunk,
    ) -> Progress:
        """Sample episodes of `chunk`, until MAX_STEPS_PER_CALL steps or the step budget."""
        sampler_state = self.sampler.load_state(job.environment, workspace.stream)
        steps = workspace.steps
        q, truncation_count, checkpoint = flat_view(state.q, np.float64), 0, 0
        max_total_steps = min(
            state.totals[0] + MAX_STEPS_PER_CALL, chunk.max_steps - chunk.warm_up_steps
        )
        for episode in range(len(chunk.epsilons)):
            epsilon, step_size = chunk.epsilons[episode], state.step_sizes[episode]
            step_limit = get_step_limit(chunk, state.totals[0], job.limits.horizon)
            limits = StepLimits(step_limit, job.limits.recorded_steps)
            episode_job = ControlJob(
                job.environment, job.action_count, job.discount, limits, 1, epsilon
            )
            learner = _OnlineLearner(q, greedy, state, step_size)
            sampler_state, length, next_state = self.sampler.sample_episode(
                episode_job, learner, workspace, sampler_state
            )
            if length > MAX_STEPS or length == 0:  # The host raises a user's error first.
                return Progress(episode, MAX_STEPS_EXCEEDED, int(length), False)
            for step in range(np.uint64(0 if self.rule.is_per_step else length)):
                ratio = 1.0
                if self.off_policy:
                    pair = steps.pairs[step]
                    is_greedy = pair == greedy[pair // np.uint32(job.action_count)]
                    ratio = is_greedy / steps.ratios[step]
                steps.ratios[step] = ratio
            truncation_count += bool(next_state >= 0)
            span = make_span(job.limits, step_limit, state.discount.window, int(length), next_state)
            for step in range(span.recorded_stop, length):  # These steps are not visits.
                workspace.visits[steps.pairs[np.uint64(step)]] -= 1
            self.rule.update_on_episode(state, steps, span, step_size)
            _add_to_totals(state, steps, span)
            state.totals[0] += chunk.warm_up_steps
            if (
                checkpoint < len(chunk.checkpoints)
                and chunk.first_episode + episode + 1 == chunk.checkpoints[checkpoint]
            ):
                record_checkpoint(chunk, checkpoint, learner, state.totals, job.action_count)
                checkpoint += 1
            if state.totals[0] >= max_total_steps:
                break
        self.sampler.save_state(sampler_state, workspace.stream)
        return Progress(episode + 1, truncation_count, int(length), bool(next_state >= 0))
