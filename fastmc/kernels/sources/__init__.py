"""Episode sources: the kernels that sample steps from an environment.

An `StepSource` steps many lanes in parallel under a fixed policy and fills a `StepBuffer`. A
`SequentialSampler` samples one episode at a time, under a policy that changes. The blackjack
kernels (`cards`, `shoe`, `counterfactual`) accumulate their own counts and use no step buffer.
"""
