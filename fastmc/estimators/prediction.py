"""Monte Carlo prediction: v and q as weighted means of the returns that follow each visit.

See Sutton and Barto (2018), sections 5.1 and 5.5.
"""

from collections.abc import Sequence

import numpy as np

from ..backends.executor import Executor
from ..core.results.base import Fields
from ..kernels.stats.moments import VISITS, summarize
from .base import SufficientStatistics
from .value_fields import make_value_fields
from .visits import VisitSampler


def estimate_values(
    sampler: VisitSampler,
    estimator_name: str,
    every_visit: bool,
    episode_count: int,
    seed: int,
    executor: Executor,
    checkpoints: Sequence[int] = (),
    initial_v: np.ndarray | None = None,
) -> Fields:
    """Return the fields of `Values` from `episode_count` episodes of `sampler`.

    With `checkpoints`, "curve" holds v after each of those episode counts, and `initial_v` is the
    value of a state that has had no visit by then.
    """
    term_rule, weight_rule, ess_rule = required = [
        None if name is None else sampler.make_update_rule(name, every_visit)
        for name in sampler.get_required_estimators(estimator_name)
    ]
    rules = list(dict.fromkeys(filter(None, required)))
    state_count = len(sampler.space.states)
    accumulator_count = sampler.space.allowed.size + state_count
    totals = np.zeros((len(rules), accumulator_count, sampler.get_accumulator_width(episode_count)))
    v = np.nan if initial_v is None else initial_v
    curve: list[np.ndarray] = []
    sampled_count = 0
    for stop in *checkpoints, episode_count:
        if stop > sampled_count:
            sampler.accumulate_visits(rules, range(sampled_count, stop), seed, executor, totals)
            sampled_count = stop
        if len(curve) < len(checkpoints):
            v_totals = totals[0, -state_count:]
            v = np.where(v_totals[:, VISITS], summarize(v_totals)[0], v)
            curve.append(v)
    statistics = SufficientStatistics(
        terms=totals[0],
        weights=None if weight_rule is None else totals[rules.index(weight_rule)],
        ess_terms=None if ess_rule in (None, term_rule) else totals[rules.index(ess_rule)],
    )
    fields = make_value_fields(sampler, estimator_name, every_visit, statistics, executor)
    return fields | ({"curve": np.array(curve)} if curve else {})
