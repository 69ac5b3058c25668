"""The Numba compiler pipeline for user functions, with passes that add run-time checks.

By default Numba checks no bounds of ``array.flat``, cannot interrupt an infinite loop, and reads 0
from an unassigned variable. It also lacks some common Python, which is in `substitutes`. The checks
of arithmetic are in `lowering`.
"""

import dis
from collections.abc import Callable
from copy import copy
from itertools import groupby
from types import CodeType, FunctionType

from ...kernels.compiler.internals import (
    FunctionPass,
    build_definitions,
    compiler,
    compute_cfg_from_blocks,
    compute_use_defs,
    errors,
    ir,
    register_pass,
    typed_passes,
    untyped_passes,
)
from ...kernels.user_functions import count_iteration
from .compile_errors import HINT_PREFIX
from .inference import TypedFunction
from .ir_rewriter import Rewriter, pass_dtypes_by_keyword
from .lowering import CheckedLower, ResultClasses
from .substitutes import check_assigned


def _is_phi_assignment(statement: ir.Stmt) -> bool:
    """Return whether `statement` passes a value on the interpreter stack to the next block."""
    return (
        isinstance(statement, ir.Assign)
        and ("$phi" in statement.target.name or "_vphi" in statement.target.name)
        and isinstance(statement.value, ir.Var)
    )


def _sort_phi_assignments(block: ir.Block) -> None:
    """Undo the hash-seed order of phi assignments in `block`, which would defeat the cache."""
    body = []
    for are_phi_assignments, group in groupby(block.body, _is_phi_assignment):
        statements = list(group)
        if are_phi_assignments:
            written = {x.target.name for x in statements}
            if not any(x.value.name in written for x in statements):
                statements.sort(key=lambda x: x.target.name)
        body += statements
    block.body = body


def _add_iteration_counters(blocks: dict[int, ir.Block]) -> None:
    """Make each ``while`` loop interruptible. ``for`` loops terminate, and may be vectorized."""
    headers = [blocks[label] for label in compute_cfg_from_blocks(blocks).loops()]
    headers = [header for header in headers if not any(header.find_exprs("iternext"))]
    if headers:
        entry = blocks[min(blocks)]
        iteration_count = entry.scope.make_temp(entry.loc)
        entry.prepend(ir.Assign(ir.Const(0, entry.loc), iteration_count, entry.loc))
        for header in headers:
            callee = header.scope.make_temp(header.loc)
            header.body[:0] = [
                ir.Assign(
                    ir.Global("count_iteration", count_iteration, header.loc), callee, header.loc
                ),
                ir.Assign(
                    ir.Expr.call(callee, [iteration_count], (), header.loc),
                    iteration_count,
                    header.loc,
                ),
            ]


def _find_live_inputs(blocks: dict[int, ir.Block]) -> set[str]:
    """Return the variables that some path from the entry reads before it assigns them."""
    live, assigned = compute_use_defs(blocks)
    size = -1
    while size < (size := sum(map(len, live.values()))):
        for label in sorted(blocks, reverse=True):
            for successor in blocks[label].terminator.get_targets():
                live[label] |= live[successor] - assigned[label]
    return set(live[min(blocks)])


def _get_copied_name(assignment: ir.Assign) -> str | None:
    """Return the source name of the variable that `assignment` copies, if it is a plain copy."""
    return assignment.value.unversioned_name if isinstance(assignment.value, ir.Var) else None


def _check_unassigned_reads(blocks: dict[int, ir.Block], code: CodeType) -> None:
    """Give each variable that may be read before it is assigned a flag, which its reads check."""
    instructions = dis.get_instructions(code)
    comprehension_variables = {x.argval for x in instructions if x.opname == "LOAD_FAST_AND_CLEAR"}
    entry = blocks[min(blocks)]
    flags = {name: entry.scope.make_temp(entry.loc) for name in sorted(_find_live_inputs(blocks))}
    for block in blocks.values() if flags else ():
        body = []
        for statement in block.body:
            location = statement.loc
            target = statement.target.name if isinstance(statement, ir.Assign) else ""
            # A comprehension saves the outer value of its variable, whether or not there is one.
            is_saved = "$" in target and _get_copied_name(statement) in comprehension_variables
            names = [] if is_saved else [variable.name for variable in statement.list_vars()]
            for name in flags:
                if names.count(name) > (name == target):
                    function, result = (block.scope.make_temp(location) for _ in range(2))
                    call = ir.Expr.call(function, [flags[name]], (), location)
                    body += [
                        ir.Assign(ir.Global("check", check_assigned, location), function, location),
                        ir.Assign(call, result, location),
                    ]
            body.append(statement)
            if target in flags:
                body.append(ir.Assign(ir.Const(True, location), flags[target], location))
        block.body = body
    for flag in flags.values():
        entry.prepend(ir.Assign(ir.Const(False, entry.loc), flag, entry.loc))


def _check_no_exception_handlers(code: CodeType) -> None:
    """Raise if `code` has a handler, which would catch compiled-only errors such as overflow."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            _check_no_exception_handlers(instruction.argval)
        elif instruction.opname == "PUSH_EXC_INFO":
            hint = "This function has a try or a with; test the condition with an if instead"
            location = ir.Loc(code.co_filename, code.co_firstlineno)
            raise errors.TypingError(HINT_PREFIX + hint, location)


class _Pass(FunctionPass):
    def __init__(self) -> None:
        FunctionPass.__init__(self)


@register_pass(mutates_CFG=False, analysis_only=False)
class _PassDtypesByKeyword(_Pass):
    _name = "fastmc_pass_dtypes_by_keyword"

    def run_pass(self, state: compiler.StateDict) -> bool:
        pass_dtypes_by_keyword(state.func_ir)
        return True


@register_pass(mutates_CFG=False, analysis_only=False)
class _AddChecks(_Pass):
    _name = "fastmc_add_checks"

    def run_pass(self, state: compiler.StateDict) -> bool:
        blocks = state.func_ir.blocks
        state.func_ir._definitions = build_definitions(blocks)
        for block in blocks.values():
            Rewriter(state.func_ir, state.pipeline.make_helper).rewrite(block)
            _sort_phi_assignments(block)
        _check_unassigned_reads(blocks, state.func_id.code)
        _add_iteration_counters(blocks)
        state.func_ir._definitions = build_definitions(blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _MakeInnerHelpers(untyped_passes.MakeFunctionToJitFunction):
    """Compiles an inner function that is passed as a value with this pipeline, not Numba's."""

    _name = "fastmc_make_inner_helpers"

    def run_pass(self, state: compiler.StateDict) -> bool:
        statements = [
            statement
            for block in state.func_ir.blocks.values()
            for statement in block.find_insts(ir.Assign)
            if getattr(statement.value, "op", None) == "make_function"
        ]
        is_changed = bool(super().run_pass(state))
        for statement in statements:
            if isinstance(statement.value, ir.Global):
                statement.value.value = state.pipeline.make_helper(statement.value.value.py_func)
        return is_changed


@register_pass(mutates_CFG=False, analysis_only=True)
class _RecordTypes(_Pass):
    _name = "fastmc_record_types"

    def run_pass(self, state: compiler.StateDict) -> bool:
        statements = [copy(x) for block in state.func_ir.blocks.values() for x in block.body]
        function = state.func_id.func
        state.metadata["typed_function"] = TypedFunction(
            function.__code__,
            id(function.__globals__),
            statements,
            dict(state.typemap),
            dict(state.calltypes),
        )
        return False


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(typed_passes.NativeLowering):
    _name = "fastmc_checked_lowering"

    @property
    def lowering_class(self) -> type[CheckedLower]:
        return CheckedLower


class UserCompiler(compiler.Compiler):
    """The pipeline for users' functions and their helpers. Use a subclass from `configure`."""

    make_helper: Callable[[FunctionType], object]
    result_classes: ResultClasses

    @classmethod
    def configure(
        cls, make_helper: Callable[[FunctionType], object], result_classes: ResultClasses
    ) -> type[UserCompiler]:
        """Return the pipeline that compiles helpers by `make_helper`, with `result_classes`."""
        members = {"make_helper": staticmethod(make_helper), "result_classes": result_classes}
        return type(cls.__name__, (cls,), members)

    def define_pipelines(self) -> list[compiler.PassManager]:
        code = self.state.func_id.code
        _check_no_exception_handlers(code)
        self.state.metadata["result_classes"] = self.result_classes
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_PassDtypesByKeyword, untyped_passes.WithLifting)
        pipeline.add_pass_after(_AddChecks, untyped_passes.InlineClosureLikes)
        pipeline.add_pass_after(_RecordTypes, typed_passes.PreLowerStripPhis)
        replacements = {
            untyped_passes.MakeFunctionToJitFunction: _MakeInnerHelpers,
            typed_passes.NativeLowering: _CheckedLowering,
        }
        pipeline.passes = [
            (replacements.get(compiler_pass, compiler_pass), description)
            for compiler_pass, description in pipeline.passes
            # This pass fuses operators on arrays, and loses the dtypes of intermediate results.
            if not (compiler_pass is typed_passes.NopythonRewrites and self.result_classes)
        ]
        pipeline.finalize()
        return [pipeline]
