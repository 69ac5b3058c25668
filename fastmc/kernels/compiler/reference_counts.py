"""Cheaper reference counting of arrays. Numba's own costs more than a simple simulator step."""

from functools import cache

from llvmlite import binding, ir

_INT64 = ir.IntType(64)
_MEMINFO_POINTER = ir.IntType(8).as_pointer()  # The first word of a MemInfo is its reference count.
_REFCOUNT_FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [_MEMINFO_POINTER])
_DELTA_BY_SYMBOL = {"NRT_incref": 1, "NRT_decref": -1}


@cache
def make_nonatomic_refcount_ir() -> str:
    """Return IR that defines NRT_incref and NRT_decref without atomic instructions.

    That is safe in a kernel. Its arguments have no MemInfo, so it counts references only to the
    arrays that it has allocated itself, and no other thread accesses those.
    """
    module = ir.Module()
    destructor = ir.Function(module, _REFCOUNT_FUNCTION_TYPE, "NRT_MemInfo_call_dtor")
    for symbol, delta in _DELTA_BY_SYMBOL.items():
        function = ir.Function(module, _REFCOUNT_FUNCTION_TYPE, symbol)
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        (meminfo,) = function.args
        with builder.if_then(builder.icmp_unsigned("!=", meminfo, _MEMINFO_POINTER(None))):
            address = builder.bitcast(meminfo, _INT64.as_pointer())
            count = builder.add(builder.load(address), _INT64(delta))
            builder.store(count, address)
            if delta < 0:
                with builder.if_then(builder.icmp_unsigned("==", count, _INT64(0)), likely=False):
                    builder.call(destructor, [meminfo])
        builder.ret_void()
    return str(module)


def uses_refcounts(module: binding.ModuleRef) -> bool:
    """Return whether `module` may call NRT_incref or NRT_decref."""
    return any(function.name in _DELTA_BY_SYMBOL for function in module.functions)


def prune_refcounts(module: binding.ModuleRef, pass_builder: binding.PassBuilder) -> None:
    """Remove matching increfs and decrefs from `module`, before those functions are replaced."""
    passes = binding.create_new_module_pass_manager()
    # The refprune pass matches a pair only within one function, and only on the same SSA value.
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_jump_threading_pass()
    passes.add_simplify_cfg_pass()
    passes.add_refprune_pass()
    passes.run(module, pass_builder)
