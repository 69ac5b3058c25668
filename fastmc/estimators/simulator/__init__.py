"""Samples a simulator, in Python or compiled. Standard errors rest on the sample alone."""
