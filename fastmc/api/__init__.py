"""The public functions. Each validates its arguments, then dispatches to an earlier layer."""
