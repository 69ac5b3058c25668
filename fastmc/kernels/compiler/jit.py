"""The JIT decorators, options and compile cache of every kernel.

Python calls a function that has `kernel` or comes from `specialize_kernel`. Such a function calls
*helpers*, which have `inline`, `subroutine` or `allocating`. A helper also remains plain Python.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from numba import config, njit

from .internals import codegen, event
from .linking import FaultTolerantCache, KernelCompiler, LateBoundFunction, register_helper

type Index = int | np.integer
"""An integer of any width and signedness. Numba compiles a helper for each that it is given."""

_SOURCE_PATHS = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_TEXT = "".join(path.read_text("utf-8") for path in _SOURCE_PATHS)
SOURCE_DIGEST = hashlib.sha256(_SOURCE_TEXT.encode()).hexdigest()[:12]
"""A hash of every source file of `fastmc.kernels`."""

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_WORDS = 8 if "+avx512f" in _FEATURES else 4
"""The number of 64-bit words in a vector. More than a register holds would spill to memory.

Results do not depend on it. Numba keeps a separate cache for each set of CPU features.
"""

JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
"""Fast-math is off, since it would make results depend on the processor. Without Numba's runtime
(`_nrt`) a function cannot allocate, and threads do not contend for shared arrays' reference counts.
"""

INLINE_OVERLOAD_OPTIONS: dict[str, object] = {"strict": False, "jit_options": {"forceinline": True}}
"""The options of `numba.extending.overload` for a function that user code calls."""


class _HasLateFunctions(Protocol):
    """What this module needs of a `static.Static`, whose module imports this one."""

    def get_late_functions(self) -> Mapping[str, LateBoundFunction]: ...


def make_cache_name(name: str, *variant: object) -> str:
    """Return `name` plus a hash of the source, the build settings and the `variant`'s repr."""
    key = SOURCE_DIGEST, config.BOUNDSCHECK, VECTOR_WORDS, variant
    return f"{name}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


def compile_cached[Function: Callable[..., object]](
    function: Function, *variant: object, **options: object
) -> Function:
    """Return a dispatcher that compiles `function` on its first call, or loads it from the cache.

    `variant` is part of the cache key, and `options` override `JIT_OPTIONS`.
    """
    # Numba checks only a function's own file for edits, but it names cache files after the
    # qualified name. With the digest in that name, an edit to any callee misses the cache.
    function.__qualname__ = make_cache_name(function.__name__, *variant)
    dispatcher = njit(nogil=True, **JIT_OPTIONS | options)(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = FaultTolerantCache(function)
    return cast(Function, dispatcher)


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a serial function that Python calls. It releases the GIL, and allocates nothing."""
    return compile_cached(function, pipeline_class=KernelCompiler)


@cache
def specialize_kernel(
    function: Callable[..., object], static: _HasLateFunctions
) -> Callable[..., Any]:
    """Return the kernel ``function(static, *arguments)``, in which `static` is a constant."""

    def entry(*arguments: object) -> object:
        return function(static, *arguments)

    entry.__name__ = function.__name__
    pipeline = KernelCompiler.with_late_functions(static.get_late_functions())
    return compile_cached(entry, function.__qualname__, static, pipeline_class=pipeline)


def inline[Function: Callable[..., object]](function: Function) -> Function:
    """Register a helper that allocates nothing and is always inlined."""
    register_helper(function, forceinline=True, **JIT_OPTIONS)
    return function


def subroutine[Function: Callable[..., object]](function: Function) -> Function:
    """Register a helper that allocates nothing and is too large to inline, such as a hot loop."""
    register_helper(function, **JIT_OPTIONS)
    return function


def allocating[Function: Callable[..., object]](function: Function) -> Function:
    """Register a helper that allocates arrays. It must return none of them to Python."""
    register_helper(function, called_as=function, **JIT_OPTIONS | {"_nrt": True})
    return function


def on_first_compile(callback: Callable[[], None]) -> None:
    """Call `callback` once, if this process has to compile a kernel that is not in the cache."""
    call_once = cache(callback)

    class Listener(event.Listener):
        def on_start(self, _: event.Event) -> None:
            call_once()

        def on_end(self, _: event.Event) -> None:
            pass

    event.register("numba:compile", Listener())
