"""The MDP, spaces, policies, argument validation, standard errors and result classes."""
