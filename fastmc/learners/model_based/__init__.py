"""Model-based control: sample transitions, fit an empirical MDP, and solve it."""
