"""The private parts of Numba that fastmc uses. No other module imports them from Numba.

A release of Numba may move or change any of them, so only the tested releases are accepted.
"""

# ruff: noqa: E402
from collections.abc import Callable

import numba

MAX_NUMBA_VERSION = (0, 68)
"""The latest (major, minor) version that has been tested. pyproject.toml has the same bound."""


def check_numba_version(version: str) -> None:
    """Raise ImportError if `version` is above MAX_NUMBA_VERSION: it could silently miscompile."""
    if tuple(map(int, version.split(".")[:2])) > MAX_NUMBA_VERSION:
        raise ImportError(
            f"fastmc has not been tested with numba {version}; upgrade fastmc, or run "
            f"pip install 'numba<{MAX_NUMBA_VERSION[0]}.{MAX_NUMBA_VERSION[1] + 1}'"
        )


check_numba_version(numba.__version__)

from numba.core import (
    caching,
    callconv,
    cgutils,
    codegen,
    compiler,
    errors,
    event,
    ir,
    lowering,
    typed_passes,
    untyped_passes,
)
from numba.core.analysis import compute_cfg_from_blocks, compute_use_defs
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import for_iter, lower_constant, lower_getattr_generic
from numba.core.ir_utils import build_definitions, find_callname, get_definition, guard
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    Signature,
    fold_arguments,
    infer_getattr,
    infer_global,
    signature,
)
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.np.numpy_support import as_dtype
from numba.np.unsafe.ndarray import empty_inferred, to_fixed_tuple

type IntrinsicDefinition = tuple[Signature, Callable[..., object]]
"""What an ``@intrinsic`` returns: its signature, and the function that emits its IR."""

__all__ = [
    "AbstractTemplate",
    "AttributeTemplate",
    "BaseContext",
    "CompileResult",
    "FunctionPass",
    "IntrinsicDefinition",
    "Signature",
    "TypingContext",
    "as_dtype",
    "build_definitions",
    "caching",
    "callconv",
    "cgutils",
    "codegen",
    "compiler",
    "compute_cfg_from_blocks",
    "compute_use_defs",
    "cpu_target",
    "empty_inferred",
    "errors",
    "event",
    "find_callname",
    "fold_arguments",
    "for_iter",
    "get_definition",
    "global_compiler_lock",
    "guard",
    "infer_getattr",
    "infer_global",
    "ir",
    "lower_constant",
    "lower_getattr_generic",
    "lowering",
    "register_pass",
    "signature",
    "to_fixed_tuple",
    "trailing_zeros",
    "typed_passes",
    "untyped_passes",
]
