"""Dynamic programming on an MDP: exact values, optimal policies and estimators' variances."""
