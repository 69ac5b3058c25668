"""Keeps ``python -X lazy_imports=all`` from deferring the imports that compilation depends on.

Numba reads a function's globals without resolving lazy imports, and modules register types and
overloads as they load, which must happen before a compilation begins.
"""

import sys

_EAGER_IMPORTERS = (
    "numba.",
    "fastmc.kernels.",
    "fastmc.environments.compiler.",
    "fastmc.environments.simulator.",
)


def exempt_compiled_modules() -> None:
    """If every import is lazy, make those within Numba and fastmc's compiled code eager."""
    if sys.get_lazy_imports() != "all":
        return
    previous_filter = sys.get_lazy_imports_filter()

    def is_lazy(importer: str | None, name: str, fromlist: tuple[str, ...] | None) -> bool:
        if f"{importer}.".startswith(_EAGER_IMPORTERS):
            return False
        return previous_filter is None or bool(previous_filter(importer, name, fromlist))

    sys.set_lazy_imports_filter(is_lazy)
