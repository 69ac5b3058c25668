"""`simulate`: sampled episodes, with every step recorded."""

from ..backends.executor import Executor
from ..core import checks
from ..core.policy import Policy
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..environments.logs.episodes import Episodes
from ..estimators.base import EvaluationSpec, Sampler
from .adapters import get_adapter
lazy from ..core.mdp import MDP
lazy from ..environments.simulator.simulator import Simulator


@hide_annotations
def simulate(
    env: MDP | Simulator,
    policy: Policy | None = None,
    *,
    episodes: float,
    start: Start = None,
    horizon: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Episodes:
    """Sample episodes and record every step, with the policy's probability of each action.

    Parameters
    ----------
    env : MDP or Simulator
        The environment.
    policy : array, dict or function
        The policy that selects actions.
    episodes : int
        The number of episodes to sample.
    start, horizon, seed, threads, progress
        As for `evaluate`.

    Returns
    -------
    Episodes

    Examples
    --------
    >>> mc.simulate(mc.OneStateLoop(), {0: "right"}, episodes=3, seed=0)
    <Episodes: 3 episodes, 3 steps>
    """
    adapter = get_adapter(env)
    adapter.check_supported("simulate")
    sampler: Sampler = adapter.make_sampler(EvaluationSpec(policy, start=start, horizon=horizon))
    with Executor(threads, progress) as executor:
        executor.progress_total = episode_count = sampler.check_episode_count(episodes)
        return sampler.simulate(episode_count, checks.resolve_seed(seed), executor)
