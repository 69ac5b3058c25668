"""Times fastmc beside its baselines. ``python -m benchmarks`` runs them all."""
