"""All Numba code.

A *source* (`sources`) samples episodes into a `step_buffer.StepBuffer`, and a *reducer*
(`reducers`) turns those steps into statistics (`stats`). A `program.Program` combines the two into
the kernel that a backend runs for each block of a job. `solvers` has the loops of dynamic
programming, and `compiler`, `simd` and `random` support the rest.

Kernels check no bounds: the layers above validate their arguments.
"""
