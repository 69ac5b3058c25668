"""The sources of episodes: built-in MDPs, Gymnasium, users' simulators, and logs."""
