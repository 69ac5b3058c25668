"""The methods of `control`, which learn a policy, and the online updates of `predict`."""
