"""Link-time optimization for Numba, so that each kernel is optimized and built only once.

By default Numba optimizes every helper and generates its machine code, and repeats that inside each
function that calls it. Here a helper is lowered only to LLVM IR. A kernel links the IR of all its
helpers into one module, which is then optimized, built and cached.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, cached_property
from typing import Any, NamedTuple
from uuid import uuid4

from llvmlite import ir
from llvmlite.binding import Linkage, ModuleRef, parse_assembly
from numba import typeof, types
from numba.extending import lower_builtin

from .constancy import IS_CONSTANT_IR
from .internals import (
    AbstractTemplate,
    BaseContext,
    CompileResult,
    Signature,
    caching,
    codegen,
    compiler,
    cpu_target,
    global_compiler_lock,
    infer_global,
)
from .reference_counts import make_nonatomic_refcount_ir, prune_refcounts, uses_refcounts

_UNUSED_PASSES = {
    "with_lifting",
    "inline_closure_likes",
    "make_function_op_code_to_jit_function",
    "inline_inlinables",
    "dead_branch_prune",
    "find_literally",
    "literal_unroll",
    "LiteralPropagation",
    "inline_overloads",
    "nopython_rewrites",
}


class _HelperLibrary(codegen.JITCodeLibrary):
    """The unoptimized IR of one function, and a list of the libraries that it calls."""

    def _optimize_functions(self, module: ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def list_with_callees(self) -> list[codegen.JITCodeLibrary]:
        """Return this library and its transitive callees, each after all its callers.

        The order matters: LLVM's linker drops a function that nothing linked so far calls.
        """
        return [self, *reversed(dict.fromkeys(reversed(self._linking_libraries)))]

    @cached_property
    def linked(self) -> _HelperLibrary:
        """A copy with the callees linked in, for Numba's own libraries, which link in any order."""
        library = _HelperLibrary(self._codegen, self.name)
        library._final_module = self._final_module.clone()
        for callee in self.list_with_callees()[1:]:
            library._final_module.link_in(callee._get_module_for_linking(), preserve=True)
        return library


class LateBoundFunction(NamedTuple):
    """A function that helpers call by symbol, and whose definition only the kernel links in."""

    digest: str
    lowered: CompileResult


def _make_late_libraries(functions: Mapping[str, LateBoundFunction]) -> list[_HelperLibrary]:
    """Return a library for each of `functions`, renamed to its symbol, with its callees."""
    libraries = []
    for symbol, (_, lowered) in functions.items():
        library = _HelperLibrary(lowered.library.codegen, symbol)
        library._final_module = lowered.library.linked._final_module.clone()
        library._final_module.get_function(lowered.fndesc.mangled_name).name = symbol
        libraries.append(library)
    return libraries


class _KernelLibrary(_HelperLibrary):
    """Links a kernel with its helpers and late-bound functions, and optimizes them together."""

    late_functions: Mapping[str, LateBoundFunction] | None = None

    def finalize(self) -> None:
        late_libraries = _make_late_libraries(self.late_functions or {})
        self._linking_libraries = self.list_with_callees()[1:] + late_libraries
        self._late_functions_use_refcounts = any(
            uses_refcounts(library._final_module) for library in late_libraries
        )
        codegen.JITCodeLibrary.finalize(self)

    def _replace_functions(self, ir_text: str) -> None:
        """Link in `ir_text`, whose definitions override any functions of the same names."""
        module, overrides = self._final_module, parse_assembly(ir_text)
        overrides.triple = module.triple
        overrides.data_layout = module.data_layout
        names = [function.name for function in overrides.functions if not function.is_declaration]
        module.link_in(overrides)
        for name in names:
            module.get_function(name).linkage = Linkage.internal

    def _internalize_helpers(self) -> None:
        # An internal function is deleted once inlined, and cannot collide with another kernel's.
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal

    def _optimize_final_module(self) -> None:
        self._replace_functions(IS_CONSTANT_IR)
        # Only user functions pass arrays often enough to justify the extra passes.
        if self._late_functions_use_refcounts:
            prune_refcounts(self._final_module, self._codegen._pass_builder())
        self._replace_functions(make_nonatomic_refcount_ir())
        self._internalize_helpers()
        passes, pass_builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, pass_builder)


class _UnoptimizedLibrary(_KernelLibrary):
    """For a function that Python calls too few times to justify optimizing it."""

    def _optimize_final_module(self) -> None:
        self._internalize_helpers()


class _HelperCompiler(compiler.Compiler):
    """Numba's nopython pipeline, without the passes for features that kernels do not use."""

    def define_pipelines(self) -> list[compiler.PassManager]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            entry for entry in pipeline.passes if entry[0].name() not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class KernelCompiler(_HelperCompiler):
    """The pipeline for a kernel that calls functions registered by `register_helper`."""

    late_functions: Mapping[str, LateBoundFunction] | None = None

    @classmethod
    def with_late_functions(
        cls, late_functions: Mapping[str, LateBoundFunction]
    ) -> type[KernelCompiler]:
        """Return a subclass that also links in `late_functions`, which are keyed by symbol."""
        return type(cls.__name__, (cls,), {"late_functions": late_functions})

    def define_pipelines(self) -> list[compiler.PassManager]:
        name = self.state.func_id.func_qualname
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), name)
        self.state.library.late_functions = self.late_functions
        self.state.library.enable_object_caching()
        return super().define_pipelines()


def lower_to_ir(
    function: Callable[..., object],
    argument_types: tuple[types.Type, ...],
    options: Mapping[str, object],
    pipeline: type[compiler.CompilerBase] = _HelperCompiler,
) -> CompileResult:
    """Compile `function` for `argument_types` to unoptimized LLVM IR, with no machine code."""
    flags = compiler.Flags()
    context = cpu_target.target_context
    cpu_target.options.parse_as_flags(
        flags, {**options, "nopython": True, "no_cpython_wrapper": True}
    )
    flags.no_compile = True
    library = _HelperLibrary(context.codegen(), function.__qualname__)
    return compiler.compile_extra(
        cpu_target.typing_context,
        context,
        function,
        argument_types,
        None,
        flags,
        {},
        library,
        pipeline,
    )


def get_linked_ir(
    lowered: CompileResult, late_functions: Mapping[str, LateBoundFunction] | None = None
) -> str:
    """Return the IR of `lowered`, a result of `lower_to_ir`, with every function that it calls."""
    module = lowered.library.linked._final_module.clone()
    for library in _make_late_libraries(late_functions or {}):
        module.link_in(library._get_module_for_linking())
    return str(module)


def make_executable(lowered: CompileResult) -> Callable[..., Any]:
    """Build `lowered`, a result of `lower_to_ir`, into a function that Python can call."""
    context, environment = lowered.target_context, lowered.environment
    descriptor = copy(lowered.fndesc)
    descriptor.env_name += f".{uuid4().hex}"  # A cached kernel may have defined the same symbol.
    with global_compiler_lock:
        library = _UnoptimizedLibrary(context.codegen(), descriptor.qualname)
        context.declare_env_global(module := library.create_ir_module("env"), descriptor.env_name)
        library.add_ir_module(module)
        with context.push_code_library(library):
            context.create_cpython_wrapper(library, descriptor, environment, None, release_gil=True)
        for callee in lowered.library.list_with_callees():
            library.add_linking_library(callee)
        function: Callable[..., Any] = context.get_executable(library, descriptor, environment)
        return function


def register_helper(
    function: Callable[..., object],
    called_as: Callable[..., object] | None = None,
    **options: object,
) -> Callable[..., Any]:
    """Let compiled code call `function` with positional arguments.

    Calls to `called_as`, which defaults to `function`, resolve to it. Each of Numba's `options` may
    be a function of the first argument's type. Return a wrapper through which Python can call the
    compiled function.
    """
    called_as = called_as or function

    def resolve_options(argument_types: tuple[types.Type, ...]) -> dict[str, object]:
        return {name: x(argument_types[0]) if callable(x) else x for name, x in options.items()}

    get_lowered = cache(
        lambda argument_types: lower_to_ir(
            function, argument_types, resolve_options(argument_types)
        )
    )

    class Template(AbstractTemplate):
        key = called_as

        def generic(
            self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]
        ) -> Signature | None:
            return (
                None if keywords else get_lowered(tuple(map(types.unliteral, arguments))).signature
            )

    @lower_builtin(called_as, types.VarArg(types.Any))
    def lower_call(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        lowered = get_lowered(signature.args)
        links_in_order = isinstance(context.active_code_library, _HelperLibrary)
        context.add_linking_libs(
            lowered.library.list_with_callees() if links_in_order else [lowered.library.linked]
        )
        return context.call_internal(builder, lowered.fndesc, signature, values)

    infer_global(called_as, types.Function(Template))

    @cache
    def get_executable(argument_types: tuple[types.Type, ...]) -> Callable[..., Any]:
        with global_compiler_lock:
            cpu_target.target_context.refresh()
            return make_executable(get_lowered(argument_types))

    return lambda *arguments: get_executable(tuple(map(typeof, arguments)))(*arguments)


class FaultTolerantCache(caching.FunctionCache):
    """Numba's disk cache, except that a corrupt file is a miss and a failed write is ignored."""

    def _index_key(self, signature: Signature, codegen: codegen.CPUCodegen) -> tuple[object, ...]:
        # The file name already covers the source and the function's closure.
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a corrupt file can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)
