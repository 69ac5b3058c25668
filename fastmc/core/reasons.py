"""The values of a result's `reason`, which explains an infinite standard error.

Each constant's name is the reason's code: compare a `reason` with the constant, never with a
literal. Sweep stores hold the texts, so a reworded one needs an entry in `api.migration`.
"""

# Any sample mean.
TOO_FEW_EPISODES = "fewer than two episodes have nonzero weight; sample more episodes"
CONSTANT_RETURNS = (
    "all sampled returns are equal, so the size of a rare return is unknown; sample more episodes"
)
CONSTANT_DIFFERENCES = (
    "all paired differences are equal, so the size of a rare difference is unknown; "
    "sample more episodes"
)
CONSTANT_FIRST_MEASURE = (
    "the first measure is equal in all episodes, so its standard error is unknown; "
    "measures that vary have finite standard errors, in .measures"
)
HEAVY_TAIL = (
    "the terms are so heavy-tailed that the sample probably omits larger ones; "
    "sample many more episodes, or call `distribution` for quantiles"
)

CONSTANT_RETURN_REASONS = CONSTANT_RETURNS, CONSTANT_FIRST_MEASURE
"""The reasons that mean that all sampled returns are equal."""

# Importance sampling.
DEGENERATE_WEIGHTS = (
    "one episode has all the weight, or the terms overflow; "
    "sample more episodes, or use a behavior policy closer to the target"
)
INFINITE_VARIANCE = (
    "the estimator has infinite variance under this behavior policy; use one closer to the target"
)
MISSED_RARE_EPISODES = (
    "the sample omits the rare episodes that have most of the weight; "
    "sample more episodes, or use a behavior policy closer to the target"
)
LOW_ESS = (
    "a few episodes have all the weight, so the effective sample size is too small; "
    "use more episodes, a shorter horizon, or estimator='model'"
)
RATIOS_BELOW_ONE = (
    "the importance ratios average well below 1, so the sample does not cover the target policy; "
    "check the behavior probabilities, or use estimator='model'"
)

# Logs.
TRUNCATED_RETURNS = (
    "episodes are truncated, so their returns are incomplete; "
    "pass horizon=, or use estimator='model'"
)
UNMODELED_TRUNCATION = (
    "the empirical model cannot continue the truncated episodes: outcomes depend on the step index "
    "as well as the state, or the log never leaves their last states; "
    "pass horizon=, or a gamma below 1"
)
NON_TERMINATING_TARGET = (
    "the target policy may never terminate in the empirical model; "
    "pass horizon=, or a gamma below 1"
)

# Learners.
NON_TERMINATING_GREEDY_POLICY = (
    "the greedy policy may never terminate; train for longer, or use a horizon or a gamma below 1"
)
ONLINE_UPDATES = "values learned by online updates have no standard error; compare several runs"
NOT_MARKOV = (
    "the observations are not Markov, so q has no finite standard error; observe more of the state"
)
