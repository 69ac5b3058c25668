"""Monte Carlo control, one episode at a time: Sutton and Barto, sections 5.3, 5.4 and 5.7.

The policy changes between episodes, so they come from a `SequentialSampler`, not a step buffer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel, subroutine
from ..compiler.static import Static
from ..sources.alias_table import TERMINAL
from ..sources.sequential import ControlJob, Workspace, improve_state
from ..stats import moments
from ..stats.estimators import EMPTY_SUFFIX
from ..stats.updates import Span, UpdateRule
from ..step_buffer import MAX_STEPS, MAX_STEPS_EXCEEDED, SequentialSampler
from .visits import record_episode_length, record_late_visit

MAX_STEPS_PER_CALL = 1 << 18  # For each checkpoint. Python handles Ctrl-C only between calls.


class ActionValueState(NamedTuple):
    """The learned action values and their greedy policy."""

    accumulators: np.ndarray  # (pairs + 1, FIELD_COUNT). The last is for `record_episode_length`.
    q: np.ndarray  # (pairs,): 0 if untried, and -inf if disallowed.
    greedy: np.ndarray  # (states,) uint32: each state's greedy pair.


class Checkpoints(NamedTuple):
    """Episode counts to reach in one call, so that short stages do not each return to Python."""

    episode_counts: np.ndarray  # Increasing.
    greedy: np.ndarray  # (checkpoints, states or 0): receives the greedy actions at each.


@kernel
def improve_policy(
    learner: ActionValueState, old_contributors: np.ndarray, action_count: int
) -> None:
    """Update q and the greedy policy where a pair has more contributors than `old_contributors`."""
    for state in range(len(learner.greedy)):
        changed = False
        for pair in range(state * action_count, (state + 1) * action_count):
            sums = moments.read(learner.accumulators[pair], 0)
            if sums.contributors > old_contributors[pair]:
                learner.q[pair], changed = moments.mean(sums), True
        if changed:
            improve_state(learner, np.uint32(state), action_count)


@dataclass(frozen=True)
class SequentialControl(Static):
    """Alternates an episode from `sampler` with an update under `rule`."""

    sampler: SequentialSampler
    rule: UpdateRule
    batched: bool  # Whether the policy improves only after several episodes.

    @inline
    def update_values(
        self, job: ControlJob, learner: ActionValueState, workspace: Workspace, span: Span
    ) -> None:
        """Run the backward pass over `span`. Off-policy, the target is the latest greedy policy."""
        rule, estimator = self.rule, self.rule.estimator
        steps, v_suffix = workspace.steps, EMPTY_SUFFIX
        for time in range(span.stop - 1, -1, -1):
            step = np.uint64(time)
            pair = steps.pairs[step]
            workspace.visits[pair] -= 1
            q_suffix = rule.compute_q_suffix(job.discount, v_suffix, steps, time, span.stop)
            state = np.uint32(pair // np.uint32(job.action_count))
            if rule.windowed and time >= span.recorded_stop:
                record_late_visit(learner.accumulators, pair)
            elif rule.has_weight(q_suffix) and (rule.every_visit or workspace.visits[pair] == 0):
                sums = moments.read(learner.accumulators, pair)
                term = rule.make_term(job.discount, q_suffix)
                sums = moments.add(sums, term, True, estimator.scaled)
                moments.write(learner.accumulators, pair, sums)
                learner.q[pair] = moments.mean(sums)
                if not self.batched:
                    improve_state(learner, state, job.action_count)
                elif not workspace.is_pending[state]:
                    workspace.pending_states[0] += 1
                    workspace.pending_states[workspace.pending_states[0]] = state
                    workspace.is_pending[state] = True
            if not estimator.on_policy:
                steps.ratios[step] = (pair == learner.greedy[state]) / steps.ratios[step]
            v_suffix = rule.compute_v_suffix(
                q_suffix, 1.0 if estimator.on_policy else steps.ratios[step]
            )
        if rule.windowed:
            record_episode_length(learner.accumulators, span)

    @subroutine
    def run_episodes(
        self,
        job: ControlJob,
        learner: ActionValueState,
        workspace: Workspace,
        episode_count: int,
        stop: int,
    ) -> tuple[int, int]:
        """Advance `episode_count` toward `stop`. Return it, and the truncation count."""
        state = self.sampler.load_state(job.environment, workspace.stream)
        step_count = 0
        truncation_count = 0
        batch_count = episode_count % job.batch_size
        while episode_count < stop and step_count < MAX_STEPS_PER_CALL:
            state, length, next_state = self.sampler.sample_episode(job, learner, workspace, state)
            truncated = next_state != TERMINAL
            if length > MAX_STEPS:
                return episode_count, MAX_STEPS_EXCEEDED
            span = Span(0, job.limits.recorded_steps, int(length), truncated, -1)
            self.update_values(job, learner, workspace, span)
            episode_count, batch_count = episode_count + 1, batch_count + 1
            step_count, truncation_count = step_count + length, truncation_count + truncated
            if self.batched and (batch_count == job.batch_size or episode_count == stop):
                for index in range(1, workspace.pending_states[0] + 1):
                    improve_state(learner, workspace.pending_states[index], job.action_count)
                    workspace.is_pending[workspace.pending_states[index]] = False
                workspace.pending_states[0] = batch_count = 0
        self.sampler.save_state(state, workspace.stream)
        return episode_count, truncation_count

    @inline
    def run_to_checkpoints(
        self,
        job: ControlJob,
        learner: ActionValueState,
        workspace: Workspace,
        episode_count: int,
        checkpoints: Checkpoints,
    ) -> tuple[int, int]:
        """Like `run_episodes`, toward the last of `checkpoints`. Record the policy at each."""
        truncation_count = 0
        for index in range(len(checkpoints.episode_counts)):
            stop = checkpoints.episode_counts[index]
            if episode_count < stop:
                episode_count, status = self.run_episodes(
                    job, learner, workspace, episode_count, stop
                )
                truncation_count = (
                    MAX_STEPS_EXCEEDED
                    if status == MAX_STEPS_EXCEEDED
                    else truncation_count + status
                )
                if episode_count < stop:
                    break
                for state in range(checkpoints.greedy.shape[1]):
                    action = learner.greedy[state] - state * job.action_count
                    checkpoints.greedy[index, state] = action
        return episode_count, truncation_count
