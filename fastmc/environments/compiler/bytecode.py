"""Rewrites generator expressions and ``:=`` in a function's bytecode, since Numba cannot read them.

No source file is needed. The result is only for Numba to read, and never for Python to execute.
"""

import dis
import inspect
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_EXHAUSTING_CONSUMERS = {"sum", "min", "max", "sorted", "list", "tuple", "set", "extend"}
_EXIT_JUMPS = {"any": "POP_JUMP_IF_TRUE", "all": "POP_JUMP_IF_FALSE"}
_NO_LOCATION_ENTRY = b"\xf9"  # A line table entry: two instructions with no location.
_INLINED_CALL_GUARD = ["COPY", "LOAD_COMMON_CONSTANT", "IS_OP", "POP_JUMP_IF_FALSE"]


def _encode(*instructions: tuple[str, int], size: int = 0) -> bytes:
    """Return the bytes of (name, argument) `instructions`, padded with NOPs to `size`."""
    encoded = bytes(byte for name, argument in instructions for byte in (dis.opmap[name], argument))
    return encoded + bytes([dis.opmap["NOP"], 0]) * ((size - len(encoded)) // 2)


class _ExceptionEntry(NamedTuple):
    """A row of an exception table. Offsets are in bytes."""

    start: int
    end: int
    target: int
    depth: int
    lasti: bool


def _get_exception_entries(code: CodeType) -> list[_ExceptionEntry]:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [_ExceptionEntry(x.start, x.end, x.target, x.depth, x.lasti) for x in entries]


def _encode_exception_table(entries: list[_ExceptionEntry], shift: int = 0) -> bytes:
    """Return CPython's encoding of `entries`, for code that has moved by `shift` bytes."""
    table = bytearray()
    for start, end, target, depth, lasti in entries:
        first = len(table)
        for number in (
            (start + shift) // 2,
            (end - start) // 2,
            (target + shift) // 2,
            2 * depth + lasti,
        ):
            # Six bits to a byte, highest first. Bit 6 says that more follow.
            table.extend(number >> bits & 63 | 64 * (bits > 0) for bits in (18, 12, 6, 0))
        table[first] |= 128
    return bytes(table)


def _find_assigned_cells(code: CodeType) -> set[str]:
    """Return the outer variables that the generators within `code` assign by ``:=``."""
    names: set[str] = set()
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name == "generator":
            stores = {x.argval for x in dis.get_instructions(inner) if x.opname == "STORE_DEREF"}
            names |= (stores | _find_assigned_cells(inner)) & set(inner.co_freevars)
    return names


def _initialize_cells(code: CodeType, names: set[str]) -> CodeType:
    """Return `code` with its cells of these `names` first set to 0. Numba passes no empty cell."""
    cells = [x for x in dis.get_instructions(code) if x.opname == "MAKE_CELL" and x.argval in names]
    parameters = inspect.getargs(code).args
    for cell in (cell for cell in cells if cell.argval not in parameters):
        prefix = _encode(("LOAD_SMALL_INT", 0), ("STORE_DEREF", cell.oparg))
        code = code.replace(
            co_code=prefix + code.co_code,
            co_linetable=_NO_LOCATION_ENTRY + code.co_linetable,
            co_exceptiontable=_encode_exception_table(_get_exception_entries(code), len(prefix)),
        )
    return code


def _convert_generator(code: CodeType, consumer: str) -> CodeType:
    """Return the generator expression `code` as a function that returns a sequence for `consumer`.

    The sequence is the list of all items. For ``any`` and ``all`` it is a tuple of the result, and
    the function returns at the item that decides it. No instruction moves, so jumps stay valid.
    """
    instructions = list(dis.get_instructions(code))
    names = [instruction.opname for instruction in instructions]
    offsets = [instruction.offset for instruction in instructions]
    raw, constants = bytearray(code.co_code), code.co_consts
    # The prologue is LOAD_FAST .0, GET_ITER, RETURN_GENERATOR, POP_TOP, RESUME.
    index = names.index("RETURN_GENERATOR")
    prologue = slice(offsets[index - 2], offsets[index + 3])
    get_iterator = bytes(raw[prologue.start : offsets[index]])
    index = names.index("YIELD_VALUE")  # RESUME and POP_TOP follow it.
    body = slice(offsets[index], offsets[index + 3])
    loop_count = sum(x.opname == "FOR_ITER" and x.argval > body.start for x in instructions[:index])
    load_none = offsets[names.index("RETURN_VALUE") - 1]
    handler = offsets[-2]  # Of StopIteration.
    if consumer in _EXIT_JUMPS:
        high, low = divmod((handler - body.stop) // 2, 256)
        jump = ("NOP", 0), ("EXTENDED_ARG", high), (_EXIT_JUMPS[consumer], low), ("CACHE", 0)
        raw[body] = _encode(*jump)
        raw[load_none : load_none + 2] = _encode(("LOAD_CONST", len(constants)))
        raw[handler:] = _encode(("LOAD_CONST", len(constants) + 1), ("RETURN_VALUE", 0))
        constants += (consumer == "all",), (consumer == "any",)
    else:
        get_iterator = _encode(("BUILD_LIST", 0)) + get_iterator
        raw[body] = _encode(("LIST_APPEND", 2 * loop_count + 1), size=body.stop - body.start)
        raw[load_none : load_none + 2] = _encode(size=2)
    raw[prologue] = get_iterator + _encode(size=prologue.stop - prologue.start - len(get_iterator))
    entries = [entry for entry in _get_exception_entries(code) if entry.target != handler]
    return code.replace(
        co_code=bytes(raw),
        co_consts=constants,
        co_name="generator",
        co_flags=code.co_flags & ~inspect.CO_GENERATOR,
        co_exceptiontable=_encode_exception_table(entries),
    )


def _find_consumer(instructions: list[dis.Instruction], index: int) -> str | None:
    """Return the name of what consumes the generator expression that is loaded at `index`."""
    positions = instructions[index].positions
    call = max(
        k for k, x in enumerate(instructions) if (x.opname, x.positions) == ("CALL", positions)
    )
    if instructions[call + 1].opname == "UNPACK_SEQUENCE":
        return "list"
    for instruction in reversed(instructions[:index]):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            return str(instruction.argval)
        if not instruction.opname.startswith(("LOAD_FAST", "BUILD_TUPLE")):  # These load its cells.
            break
    return None


def _convert_generators(code: CodeType) -> CodeType:
    """Return `code` with each generator expression that is consumed at once as a function.

    Any other is kept, and Numba rejects it: a list would change the order or the number of draws.
    """
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    raw = bytearray(code.co_code)
    constants = [_convert_generators(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    consumer = None
    for index, instruction in enumerate(instructions):
        if [x.opname for x in instructions[index : index + 4]] == _INLINED_CALL_GUARD and callable(
            instructions[index + 1].argval
        ):
            # CPython inlines any(...) and the like, but keeps a plain call. Jump to that.
            consumer, jump = instructions[index - 1].argval, instructions[index + 3]
            high, low = divmod((jump.argval - jump.end_offset) // 2, 256)
            size = jump.end_offset - instruction.offset - 4
            jump_bytes = _encode(("EXTENDED_ARG", high), ("JUMP_FORWARD", low))
            raw[instruction.offset : jump.end_offset] = _encode(size=size) + jump_bytes
        elif instruction.opname == "LOAD_CONST" and instruction.arg is not None:
            constant = constants[instruction.arg]
            if isinstance(constant, CodeType) and constant.co_name == "<genexpr>":
                consumer = consumer or _find_consumer(instructions, index)
                if consumer in _EXHAUSTING_CONSUMERS or consumer in _EXIT_JUMPS:
                    constants[instruction.arg] = _convert_generator(constant, consumer)
                consumer = None
    code = code.replace(co_code=bytes(raw), co_consts=tuple(constants))
    return _initialize_cells(code, _find_assigned_cells(code))


def _rewrite_walrus(code: CodeType) -> CodeType:
    """Return `code` with each ``:=`` as a store and a load, since Numba mishandles COPY and store.

    Both forms are two instructions long, so no jump target moves.
    """
    raw = bytearray(code.co_code)
    opcodes = dis.opmap
    for copy, store in pairwise(dis.get_instructions(code)):
        if (copy.opname, copy.arg) != ("COPY", 1) or store.is_jump_target:
            continue
        slot = raw[store.offset + 1]
        match store.opname:
            case "STORE_FAST":
                replacement = opcodes["STORE_FAST"], slot, opcodes["LOAD_FAST"], slot
            case "STORE_DEREF":
                replacement = opcodes["STORE_DEREF"], slot, opcodes["LOAD_DEREF"], slot
            case "STORE_FAST_LOAD_FAST":  # Its argument holds both variables, in four bits each.
                stored, loaded = divmod(slot, 16)
                replacement = (
                    opcodes["STORE_FAST"],
                    stored,
                    opcodes["LOAD_FAST_LOAD_FAST"],
                    16 * stored + loaded,
                )
            case _:
                continue
        raw[copy.offset : copy.offset + 4] = replacement
    constants = (_rewrite_walrus(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_code=bytes(raw), co_consts=tuple(constants))


@lru_cache(maxsize=256)
def rewrite_for_numba(code: CodeType) -> CodeType:
    """Return code that is equivalent to `code`, in forms that Numba supports."""
    return _rewrite_walrus(_convert_generators(code))
