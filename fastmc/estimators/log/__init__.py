"""Off-policy evaluation from logged episodes, by importance sampling or a fitted model."""
