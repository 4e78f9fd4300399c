"""What a class's constructor assigns, and what its other methods change, read from their bytecode."""

import dis
import inspect
import types
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_GLOBAL")
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "put"}


class Assignment(NamedTuple):
    """One statement `self.name = ...` in a constructor."""

    reads: frozenset[str]
    """Every name that the value is computed from, also through local variables."""
    uses_arguments: bool
    parameter: str | None
    """The argument that is assigned as it is, if any."""
    usual: Any
    """That argument's default, or the constant that is assigned. Otherwise `inspect.Parameter.empty`."""


@lru_cache(maxsize=1024)
def assigned_by_constructors(kind: Any) -> dict[str, list[Assignment]]:
    """By attribute, for the class and its bases. The environment that a wrapper is given counts as no argument."""
    found = defaultdict(list)
    for function in methods_of(kind):
        if function.__name__ in ("__init__", "__post_init__"):
            for name, assignment in _assignments(function):
                found[name].append(assignment)
    return dict(found)


@lru_cache(maxsize=1024)
def changed_by_methods(kind: Any, through_any_call: bool = False) -> frozenset[str]:
    """The names that `changed_names` finds in the methods other than constructors and the setters of properties."""
    methods = (each for each in methods_of(kind) if each.__name__ not in ("__init__", "__post_init__"))
    return frozenset(name for each in methods for name in changed_names(each.__code__, through_any_call))


def methods_of(kind: type) -> list[types.FunctionType]:
    """With the getters of its properties."""
    members = (each.fget if type(each) is property else each for base in kind.__mro__ for each in vars(base).values())
    return list(filter(inspect.isfunction, map(inspect.unwrap, filter(inspect.isfunction, members))))


@cache
def changed_names(code: types.CodeType, through_any_call: bool = False) -> frozenset[str]:
    """The attributes and outer variables that the code assigns to, or edits, as in `self.a[0] = 1` or `a.append(1)`.

    The links of such a chain are the instructions that start at the same place in the source.
    """
    instructions = list(dis.get_instructions(code))
    calls = {each for each in instructions if each.opname == "LOAD_METHOD" or "NULL|self" in each.argrepr[:200]}
    edits = [each for each in calls if through_any_call or each.argval in _MUTATORS]
    starts = set(map(_start, [*edits, *(each for each in instructions if each.opname in _STORES)]))
    names = {name for each in instructions if _start(each) in starts and each not in edits for name in _names(each)}
    names |= {each.argval for each in instructions if each.opname == "STORE_DEREF" and each.argval in code.co_freevars}
    inner = (changed_names(each, through_any_call) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names).union(*inner)


def _assignments(function: types.FunctionType) -> Iterator[tuple[str, Assignment]]:
    own, *others = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in others if each.name not in ("env", "venv")}
    instructions = [each for each in dis.get_instructions(function) if each.opname != "EXTENDED_ARG"]
    sources: dict[str, set[str]] = defaultdict(set)  # of each local variable
    for index, store in enumerate(instructions):
        if not store.opname.startswith("STORE_"):
            continue
        statement = [each for each in instructions[:index] if _start(each)[0] >= _start(store)[0]]
        names = [name for each in statement for name in _names(each)]
        reads = set(names).union(*(sources[name] for name in names))
        if store.opname != "STORE_ATTR":
            for name in _names(store)[:1]:
                sources[name] |= reads
        elif names[-1:] == [own.name]:
            is_direct = len(statement) <= 2 and len(names) == 2 and names[0] in defaults and not sources[names[0]]
            is_constant = len(statement) == 2 and statement[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            usual = defaults[names[0]] if is_direct else statement[0].argval if is_constant else inspect.Parameter.empty
            uses_arguments = not reads.isdisjoint(defaults)
            yield store.argval, Assignment(frozenset(reads), uses_arguments, names[0] if is_direct else None, usual)


def _names(instruction: dis.Instruction) -> list[str]:
    """From Python 3.13 on, an instruction may load two variables."""
    if instruction.opcode not in (*dis.hasname, *dis.haslocal, *dis.hasfree):
        return []
    return list(instruction.argval) if isinstance(instruction.argval, tuple) else [instruction.argval]


def _start(instruction: dis.Instruction) -> tuple[int, int | None]:
    place = instruction.positions or dis.Positions()
    return place.lineno or 0, place.col_offset
