"""Compiles user functions with Numba, so that they behave as in Python or are rejected.

`simulator_functions` and `user_functions` are the entry points. Each function passes through:

1. `label_constants`, `constants` and `bytecode`, which rewrite a copy of it and of its globals;
2. `pipeline`, which redirects calls to `substitutes` and lowers with checked `arithmetic`;
3. `inference`, which rejects `unsupported_operations`;
4. `differential_check`, which compares it with the Python original on sampled inputs.
"""
