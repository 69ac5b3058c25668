"""Compiles copies of user functions to LLVM IR, and caches the most recent results."""

import inspect
import re
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import cache, cached_property
from types import FunctionType
from typing import Any
from weakref import WeakSet

from numba import njit, types

from ...core.hashing import compute_fingerprint
from ...core.signatures import get_signature
from ...kernels.compiler.internals import CompileResult, cpu_target, errors, global_compiler_lock
from ...kernels.compiler.linking import get_linked_ir, lower_to_ir, make_executable
from ...kernels.random import rng  # noqa: F401  # Registers the compiled methods of `rng`.
from ...kernels.user_functions import SHOULD_STOP_SYMBOL
from ..simulator.fingerprints import Fingerprint
from ..simulator.references import Function
from ..simulator.snapshots import FunctionCopier
from .bytecode import rewrite_for_numba
from .classes import Classes
from .compile_errors import make_compile_error, make_recursion_error, translate_numba_error
from .constants import convert_global
from .inference import Inference, UnsupportedOperation
from .lowering import ResultClasses
from .pipeline import UserCompiler

_JIT_OPTIONS = {"boundscheck": True, "forceinline": True, "no_cfunc_wrapper": True}
_CACHE_SIZE = 256

# Patterns in LLVM IR.
_GLOBAL = re.compile(r'\] c"[^"]*"|@(?:"[^"]*"|[\w.$]+)')
_LOCAL = re.compile(r'%(?:"[^"]*"|[\w.$]+)')
_FUNCTION = re.compile(r"^define .*?^}", re.M | re.S)
_ADDRESS = re.compile(r"inttoptr \(i64 (\d+) ")
_LABEL = re.compile(r'^("[^"]*"|[\w.$]+):', re.M)

_compile_cache: dict[Hashable, Any] = {}
_helpers: WeakSet[object] = WeakSet()  # Numba embeds their addresses in the IR, unused.


def _wrap_fixed_arity(argument_count: int, function: Function) -> Function:
    """Return a wrapper of `argument_count` arguments, for a `function` with defaults or ``*``."""
    wrappers: list[Function] = [
        lambda a: function(a),
        lambda a, b: function(a, b),
        lambda a, b, c: function(a, b, c),
        lambda a, b, c, d: function(a, b, c, d),
    ]
    return wrappers[argument_count - 1]


class CompileAttempt:
    """One attempt to compile some functions, with Numba's runtime (NRT) if it `allocates`.

    `result_classes` comes from the `inference` of an earlier attempt, or is empty.
    """

    def __init__(self, allocates: bool, result_classes: ResultClasses) -> None:
        self.allocates = allocates
        self._options = _JIT_OPTIONS | {"_nrt": allocates}
        self._pipeline = UserCompiler.configure(cache(self._make_helper), result_classes)
        self._copier = FunctionCopier(self._make_helper, convert_global, rewrite_for_numba)
        self.inference = Inference(self._copier.originals)

    def _make_helper(self, function: FunctionType) -> object:
        helper = njit(pipeline_class=self._pipeline, **self._options)(function)
        _helpers.add(helper)
        return helper

    def infer(self, role: str, lowered: CompileResult, arguments: list[Classes]) -> Classes:
        """Return the classes of the result of `lowered`, for `arguments` of these classes.

        Raises TypeError for an operation that would differ from Python, so every result of `lower`
        must pass through here before it runs.
        """
        try:
            return self.inference.infer_result(lowered, arguments)
        except UnsupportedOperation as error:
            location, hint = error.args
            raise make_compile_error(role, location.filename, location.line, hint) from None

    def lower(
        self, role: str, function: Function, argument_types: tuple[types.Type, ...]
    ) -> CompileResult:
        """Lower a copy of `function` to LLVM IR for `argument_types`, or raise TypeError."""
        if len(get_signature(function).parameters) != len(argument_types) or (
            function.__code__.co_flags & inspect.CO_VARARGS
        ):
            function = _wrap_fixed_arity(len(argument_types), function)
        copy = self._copier.copy(function).py_func
        if self._copier.recursive_function:
            raise make_recursion_error(role, self._copier.recursive_function)
        try:
            return lower_to_ir(copy, argument_types, self._options, self._pipeline)
        except Exception as error:
            raise translate_numba_error(role, error, self._copier.functions) from None


def _compile_with_classes[Result](
    build: Callable[[CompileAttempt], Result], allocates: bool
) -> Result:
    """Run `build`, and run it again if the inference finds operations that need NumPy's rules."""
    result = build(attempt := CompileAttempt(allocates, {}))
    result_classes = attempt.inference.result_classes
    return build(CompileAttempt(allocates, result_classes)) if result_classes else result


def compile_with_nrt_fallback[Result](build: Callable[[CompileAttempt], Result]) -> Result:
    """Run `build` without Numba's runtime, which prevents vectorization, or else with it."""
    with global_compiler_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.NumbaWarning)
        cpu_target.target_context.refresh()
        try:
            return _compile_with_classes(build, allocates=False)
        except TypeError, RuntimeError:
            return _compile_with_classes(build, allocates=True)


def _canonicalize_ir(text: str) -> str:
    """Return the LLVM IR `text` without the names and addresses that differ between processes."""
    helper_ids = {id(helper) for helper in _helpers}
    text = _ADDRESS.sub(lambda x: "inttoptr (a helper " if int(x[1]) in helper_ids else x[0], text)
    text = re.sub(r'!"_Z[^"]*"', "!name", text)  # The name of an alias scope.
    text = _LABEL.sub(r"%\1:", text)
    lines = [line.partition("; preds")[0].rstrip() for line in text.splitlines()]
    lines = [line for line in lines if not line.startswith((";", "source_filename"))]
    external_names = {_GLOBAL.findall(line)[0] for line in lines if line.startswith("declare")}
    new_names: dict[str, str] = {}

    def rename_global(match: re.Match[str]) -> str:
        name = match[0]
        is_data = not name.startswith("@")  # The bytes of an array, which may contain an @.
        if is_data or name in external_names:
            return name
        return new_names.setdefault(name, f"@{len(new_names)}")

    return _FUNCTION.sub(_rename_locals, _GLOBAL.sub(rename_global, "\n".join(lines)))


def _rename_locals(function: re.Match[str]) -> str:
    """Number the locals of `function`, since LLVM's suffixes for inlined names are not stable."""
    new_names: dict[str, str] = {}
    return _LOCAL.sub(lambda x: new_names.setdefault(x[0], f"%{len(new_names)}"), function[0])


class CompiledCode:
    """User functions and their compiled forms.

    Attributes:
        functions: Python copies of the functions, by role.
        lowered: Numba's results, by role. A subclass sets them.
        referenced_names: the globals and attributes that the functions and their helpers name.
        checked_cases: the cases that have passed the `differential_check`.
    """

    lowered: dict[str, CompileResult]

    def __init__(self, functions: Mapping[str, Function]) -> None:
        copier = FunctionCopier()
        self.functions: dict[str, Function] = {
            role: copier.copy(function) for role, function in functions.items()
        }
        self.referenced_names = {
            name for copy in copier.functions for name in copy.__code__.co_names
        }
        self.checked_cases: set[Hashable] = set()

    @cached_property
    def _canonical_ir(self) -> str:
        with global_compiler_lock:
            return _canonicalize_ir("\n".join(map(get_linked_ir, self.lowered.values())))

    @property
    def signatures(self) -> str:
        """The argument and return types of the functions, as text with no addresses."""
        signatures = {role: str(result.signature) for role, result in self.lowered.items()}
        return re.sub(r"0x\w+", "", repr(signatures))

    @cached_property
    def digest(self) -> str:
        """A digest of the IR and the signatures, which keys the kernels that link them."""
        return compute_fingerprint(self._canonical_ir, self.signatures)

    @cached_property
    def may_hang(self) -> bool:
        """Whether a function has a ``while`` loop."""
        return f"@{SHOULD_STOP_SYMBOL}" in self._canonical_ir

    @cached_property
    def executables(self) -> dict[str, Function]:
        """The compiled functions, by role, in a form that Python can call."""
        return {role: make_executable(result) for role, result in self.lowered.items()}


def get_or_compile[Code](fingerprint: Fingerprint, variant: str, build: Callable[[], Code]) -> Code:
    """Return the result of `build`, cached by `fingerprint` and `variant` unless it is opaque."""
    if fingerprint.is_opaque:
        return build()
    key = fingerprint.digest, variant
    if (code := _compile_cache.get(key)) is None:
        _compile_cache[key] = code = build()
        for old_key in list(_compile_cache)[:-_CACHE_SIZE]:
            _compile_cache.pop(old_key, None)
    return code
