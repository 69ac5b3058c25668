"""Compiles a program to PTX, the assembly language that NVIDIA's driver accepts.

Numba's LLVM IR for the CPU source gets an entry point and goes through llvmlite's PTX backend, so
no CUDA toolkit is needed. Arithmetic is never fused, which keeps results identical to the CPU's.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
from numba import typeof, types

from ..core import checks
from ..core.atomic_files import write_atomically
from ..kernels.compiler.internals import global_compiler_lock
from ..kernels.compiler.jit import JIT_OPTIONS, make_cache_name
from ..kernels.compiler.linking import FaultTolerantCache, get_linked_ir, lower_to_ir
from ..kernels.program import BLOCK_SUM_SYMBOL, Program, run_part
from ..kernels.random.streams import BLOCK_WORDS
from ..kernels.user_functions import SHOULD_STOP_SYMBOL
from .blocks import Blocks

ENTRY_NAME = "run_parts"
THREADS_PER_CUDA_BLOCK = 128

_TARGET_TRIPLE, _MIN_ARCHITECTURE = "nvptx64-nvidia-cuda", "sm_75"
_MATH_CALL = re.compile(  # PTX has none of these functions, so NVIDIA's libdevice supplies them.
    r"@(?:llvm\.|numba_)?(exp|exp2|expm1|log|log2|log10|log1p|pow|a?(?:sin|cos|tan)h?|atan2|erfc?"
    r"|[lt]gamma|hypot|fmod|cbrt|sqrt|ldexp|nextafter|floor|ceil|trunc|rint)(?:\.f64|(f|\.f32))?\("
)
_FLOAT_REMAINDER = re.compile(r"frem (double|float) ([^,]+), ([^,\s]+)")  # PTX's is inexact.
_SUPPORTED_INTRINSIC = re.compile(  # Any other could abort the process in LLVM's backend.
    r"llvm\.(nvvm|lifetime|assume|experimental\.noalias|mem(cpy|set|move)|[su](min|max)|f?abs|fsh[lr]"
    r"|ct(pop|lz|tz)|bswap|bitreverse|floor|ceil|trunc|rint|round|nearbyint|copysign|sqrt|fma"
    r"|(min|max)(num|imum)|[su](add|sub|mul|cmp)|fpto[su]i|is\.fpclass|vector\.reduce|trap|expect)"
)
_MAX_LOOP_ITERATIONS = 1 << 26  # Of a user's while loop. A GPU kernel cannot be interrupted.
_MODULE_DIGEST = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _make_block_sum_ir() -> str:
    """Return IR that sums a value below 2**32 over the BLOCK_WORDS adjacent threads of a block."""
    round_count = BLOCK_WORDS.bit_length() - 1
    butterfly = "".join(
        f"""
      %other{k} = call i32 @llvm.nvvm.shfl.sync.bfly.i32(
        i32 %mask, i32 %sum{k}, i32 {1 << k}, i32 31)
      %sum{k + 1} = add i32 %sum{k}, %other{k}"""
        for k in range(round_count)
    )
    return f"""
    define i64 @{BLOCK_SUM_SYMBOL}(i64 %value) convergent alwaysinline {{
      %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      %first = and i32 %thread, {32 - BLOCK_WORDS}
      %mask = shl i32 {2**BLOCK_WORDS - 1}, %first
      %sum0 = trunc i64 %value to i32{butterfly}
      %result = zext i32 %sum{round_count} to i64
      ret i64 %result
    }}"""


def _make_should_stop_ir() -> str:
    """Return IR that stops a user's ``while`` loop after _MAX_LOOP_ITERATIONS."""
    return f"""
    define i64 @{SHOULD_STOP_SYMBOL}(i64 %iterations) alwaysinline {{
      %exceeded = icmp sge i64 %iterations, {_MAX_LOOP_ITERATIONS}
      %result = zext i1 %exceeded to i64
      ret i64 %result
    }}"""


def _make_entry_ir(function: llvm.ValueRef) -> str:
    """Return IR for the entry point ``(part_count, *job, first_part, out, truncation_counts)``.

    Each thread calls `function`, the lowered `run_part`, with its own index.
    """
    # Numba flattens the arguments. The return slot, the exception slot and the program come first.
    argument_types = [str(argument.type) for argument in function.arguments][3:-1]
    arguments = ", ".join(f"{name} %a{k}" for k, name in enumerate(argument_types))
    parameters = arguments.replace("ptr", "ptr noalias")
    return f"""
    define ptx_kernel void @{ENTRY_NAME}(i64 %part_count, {parameters}) {{
      %slots = alloca [2 x i64]
      %cuda_block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
      %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      %first = mul i32 %cuda_block, {THREADS_PER_CUDA_BLOCK}
      %index32 = add i32 %first, %thread
      %index = zext i32 %index32 to i64
      %in_range = icmp ult i64 %index, %part_count
      br i1 %in_range, label %body, label %done
    body:
      call i32 @"{function.name}"(ptr %slots, ptr %slots, ptr null, {arguments}, i64 %index)
      br label %done
    done:
      ret void
    }}"""


def _redirect_math_calls(ir: str) -> str:
    """Return `ir` with libdevice calls for the math functions that PTX lacks."""
    for float_type, name in ("double", "fmod"), ("float", "fmodf"):
        if f"frem {float_type}" in ir:
            ir += f"\ndeclare {float_type} @{name}({float_type}, {float_type})"
    ir = _FLOAT_REMAINDER.sub(
        lambda x: f"call {x[1]} @fmod{'f' * (x[1] == 'float')}({x[1]} {x[2]}, {x[1]} {x[3]})", ir
    )
    return _MATH_CALL.sub(lambda match: f"@__nv_{match[1]}{'f' * bool(match[2])}(", ir)


def _remove_duplicate_declarations(ir: str) -> str:
    """Return `ir` with one declaration of each function. Two may have been renamed alike."""
    first_matches: dict[str, re.Match[str]] = {}
    return re.sub(
        r"^declare .*?(@\S+?)\(.*",
        lambda match: match[0] if first_matches.setdefault(match[1], match) is match else "",
        ir,
        flags=re.M,
    )


def _compile_to_ptx(program: Program, signature: tuple[types.Type, ...]) -> str:
    """Return the PTX of `program` for `signature`, or raise ValueError if a GPU cannot run it."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(_TARGET_TRIPLE)
    machine = target.create_target_machine(cpu=_MIN_ARCHITECTURE, opt=3)
    lowered = lower_to_ir(run_part, signature, JIT_OPTIONS)
    entry = _make_entry_ir(lowered.library.get_function(lowered.fndesc.mangled_name))
    ir = get_linked_ir(lowered, program.get_late_functions())
    ir = re.sub(r"^target (triple|datalayout).*", "", ir, flags=re.M)
    # A lane's state stays in registers only if every function is inlined. Any that calls the block
    # sum must be `convergent`, so that it is not moved between branches.
    ir = re.sub(r"^attributes .*|(?<=\))( local_unnamed_addr)? #\d+", "", ir, flags=re.M)
    ir = re.sub(r"^(define .*\))(.*) \{$", r"\1 alwaysinline convergent\2 {", ir, flags=re.M)
    ir = re.sub(rf"^declare .*@({BLOCK_SUM_SYMBOL}|{SHOULD_STOP_SYMBOL})\(.*", "", ir, flags=re.M)
    ir = _remove_duplicate_declarations(_redirect_math_calls(ir))
    module = llvm.parse_assembly(ir + entry + _make_block_sum_ir() + _make_should_stop_ir())
    if "@__nv_" in ir:
        libdevice = checks.import_optional("cuda.pathfinder", "cuda").find_bitcode_lib("device")
        module.link_in(llvm.parse_bitcode(Path(libdevice).read_bytes()))
    module.triple, module.data_layout = _TARGET_TRIPLE, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY_NAME:
            value.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(module, builder)
    unsupported = [
        function.name
        for function in module.functions
        if function.is_declaration and not _SUPPORTED_INTRINSIC.match(function.name)
    ]
    unsupported += ["a huge array" for x in module.global_variables if "dynamic.globals" in x.name]
    if unsupported:
        raise ValueError(
            "a GPU cannot run this simulator: it may not allocate, have arrays in its state, "
            f"or use CPU-only functions ({', '.join(unsupported[:3])})"
        )
    return str(machine.emit_assembly(module))


def _prepend_checksum(ptx: str) -> str:
    return f"// {hashlib.sha256(ptx.encode()).hexdigest()}\n{ptx}"


def get_ptx(program: Program, signature: tuple[types.Type, ...]) -> str:
    """Return the PTX of `program` for `signature`. It is cached in Numba's cache directory."""
    path = None
    # There may be no writable directory, or no valid file in it.
    with suppress(RuntimeError, OSError, UnicodeError):
        key = _MODULE_DIGEST, llvm.llvm_version_info, program, *map(str, signature)
        path = Path(FaultTolerantCache(get_ptx).cache_path, f"{make_cache_name('gpu', *key)}.ptx")
        if (cached := path.read_text("ascii")) == _prepend_checksum(cached.partition("\n")[2]):
            return cached
    with global_compiler_lock:
        ptx = _prepend_checksum(_compile_to_ptx(program, signature))
    if path is not None:
        with suppress(OSError), write_atomically(path) as temporary_path:
            temporary_path.write_text(ptx, "ascii")
    return ptx


def get_kernel_signature(program: Program, job: object, output_ndim: int) -> tuple[types.Type, ...]:
    """Return the Numba argument types of `run_part`. A thread's output has `output_ndim` axes."""
    out = types.Array(types.float64, output_ndim + 1, "C")
    return typeof(program), typeof(job), types.int64, out, types.int64[::1], types.int64


def get_thread_output_shape(blocks: Blocks) -> tuple[int, ...]:
    """Return the shape of one thread's slice of the output of one of `blocks`."""
    return blocks.output_shape[0] // blocks.program.part_count, *blocks.output_shape[1:]


def make_array_words(address: int, shape: tuple[int, ...], item_bytes: int) -> list[int]:
    """Return Numba's flattened struct for the C-ordered array of `shape` at `address`.

    Its fields are meminfo, parent, size, item size, data pointer, shape and strides.
    """
    strides = [item_bytes * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return [0, 0, int(np.prod(shape)), item_bytes, address, *shape, *strides]
