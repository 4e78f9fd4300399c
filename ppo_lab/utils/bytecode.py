"""The names that a function loads, read from its bytecode."""

import dis
import types
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple


class Names(NamedTuple):
    """The names that a function's code uses. Its string constants count too, since it might pass one to `getattr`."""

    globals: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]
    imports: frozenset[str]


@cache
def names_in(code: types.CodeType) -> Names:
    """The names that this code uses, including the code of functions defined inside it."""
    found: tuple[set[str], ...] = (set(), set(), set(), set())
    loaded, attributes, strings, imports = found
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            loaded.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level = [each.argval for each in instructions[:index] if each.opname != "EXTENDED_ARG"][-2]
            imports.add("." * level + instruction.argval)
    for constant in _flattened(code.co_consts):
        if isinstance(constant, str):
            strings.add(constant)
        elif isinstance(constant, types.CodeType):
            for names, inner in zip(found, names_in(constant), strict=True):
                names |= inner
    return Names(*map(frozenset, found))


@cache
def dotted_globals(code: types.CodeType) -> list[tuple[str, ...]]:
    """Each global that this code loads, with the attributes that it then takes from it, as in `th.nn.utils.clip`."""
    chains: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*map(tuple, chains), *(chain for each in inner for chain in dotted_globals(each))]


def has_handler(code: types.CodeType) -> bool:
    """Whether this code, or a function defined inside it, has a `try` or a `with`."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return bool(code.co_exceptiontable) or any(map(has_handler, inner))


def _flattened(constants: tuple[Any, ...]) -> Iterator[Any]:
    for constant in constants:
        yield from _flattened(constant) if isinstance(constant, tuple) else [constant]
