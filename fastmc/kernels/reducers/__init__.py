"""Reducers: the kernels that turn sampled or logged steps into sums, histograms and updates.

| Result | Modules |
|---|---|
| the value of a start | `forward`, `return_writer`, `checkpoints`, `user_estimators` |
| every v and q | `visits`, applied by `backward`, `sharded` and `logged`; `acyclic` |
| control | `sequential`, `online` |
| the steps themselves | `record`, `transitions`, `transition_counts` |
| other statistics | `histogram`, `pilot`, `per_decision`, `bootstrap` |

`episode_buffer` assembles complete episodes for the reducers that need them.
"""
