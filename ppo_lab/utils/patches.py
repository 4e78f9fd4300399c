"""Finds a patch on some methods of the libraries, or on any function that their source calls by name."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import isclass, isfunction, ismodule, unwrap
from itertools import product
from operator import getitem, is_
from typing import Any, NamedTuple

from torch import Tensor

from ppo_lab.users_code import LIBRARIES, is_patch
from ppo_lab.utils.bytecode import dotted_globals, names_in

_SB3 = ("stable_baselines3", "sb3_contrib")
# These only move a tensor's numbers, and we call them too. Profilers patch them, to count the waits for a GPU.
_TRANSFERS = {"cpu", "item", "numpy", "tolist", "to"}


class _Slot(NamedTuple):
    """A place in a class or a module where a function can be replaced."""

    table: Mapping[str, Any]
    name: str
    shown: str
    goes_by_name: bool
    """Whether the function there has this name unless it was replaced. Torch has too many aliases for that."""
    caller: str | None
    """The module of torch's that calls it, if any. The search goes no deeper into torch than that module."""


class Callees:
    """Some methods, each given as a class and a name, and all that they call through globals or through a tensor.

    They are read from the bytecode of the installed libraries, so no list of ours can miss one.
    """

    def __init__(self, methods: Sequence[tuple[type, str]]) -> None:
        self._methods, self._changes = methods, 0
        self._search()

    def replaced(self) -> str | None:
        """The name of one that is not the library's own. While nothing changes, this takes microseconds."""
        self.changes()
        return self._replaced

    def changes(self) -> int:
        """How often any of them has been found changed."""
        try:
            same_values = all(map(is_, map(getitem, self._tables, self._keys), self._values))
        except KeyError:
            same_values = False
        if not same_values or self._read_newest_names() != self._newest_names:
            before = self._values  # a class may also grow for another reason, as when an instance is copied
            self._search()
            self._changes += list(map(id, before)) != list(map(id, self._values))
        return self._changes

    def _search(self) -> None:
        slots = {(id(slot.table), slot.name): slot for slot in self._slots()}.values()
        filled = [slot for slot in slots if slot.name in slot.table]
        self._tables, self._keys = [slot.table for slot in filled], [slot.name for slot in filled]
        self._classes: list[Any] = list(
            {id(slot.table): slot.table for slot in slots if slot.name not in slot.table}.values()
        )
        self._newest_names = self._read_newest_names()
        self._values = list(map(getitem, self._tables, self._keys))
        self._replaced = next((slot.shown for slot in slots if not _is_original(slot)), None)

    def _read_newest_names(self) -> list[Any]:
        """Most methods are inherited. A patch on one adds a name to the class, which comes last in its table."""
        return [*map(len, self._classes), *map(next, map(reversed, self._classes))]

    def _slots(self) -> Iterator[_Slot]:
        of_tensors, seen = vars(Tensor), set()
        tables = {kind: vars(kind) for kind, _ in self._methods}
        pending = [_Slot(tables[kind], name, f"{kind.__name__}.{name}", False, None) for kind, name in self._methods]
        for slot in pending:
            yield slot
            if not isfunction(function := _value(slot)) or function in seen or is_patch(function):
                continue
            seen.add(function)
            function = unwrap(function)
            is_sb3s = _package(function) in _SB3
            if not isfunction(function) or not (is_sb3s or slot.caller in (None, function.__module__)):
                continue
            caller = None if is_sb3s else function.__module__
            for chain in dotted_globals(function.__code__):
                pending += _slots_along(function.__globals__, chain, caller)
            methods = [
                name for name in sorted(names_in(function.__code__).attributes - _TRANSFERS) if hasattr(Tensor, name)
            ]
            pending += [_Slot(of_tensors, name, f"Tensor.{name}", False, caller) for name in methods]


class ClassPatches:
    """Finds a method or a property of the user's on some of the libraries' classes, or on their bases."""

    def __init__(self, kinds: Sequence[type]) -> None:
        self._kinds = list({base: None for kind in kinds for base in kind.__mro__[:-1]})
        self._known: list[dict[str, Any]] = []

    def find(self) -> str | None:
        """Returns its name. While the classes stay as they are, this takes microseconds."""
        if list(map(vars, self._kinds)) == self._known:
            return None
        for kind in self._kinds:
            for name, member in vars(kind).items():
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if is_patch(function) if isfunction(function) else callable(function) and name[:2] != "__":
                    return f"{kind.__name__}.{name}"
        self._known = [dict(vars(kind)) for kind in self._kinds]
        return None


@lru_cache(maxsize=64)
def patches_on(kinds: tuple[type, ...]) -> ClassPatches:
    return ClassPatches(kinds)


@lru_cache(maxsize=64)
def callees(methods: tuple[tuple[type, str], ...]) -> Callees:
    return Callees(methods)


@lru_cache(maxsize=64)
def callees_in(classes: tuple[type, ...], names: tuple[str, ...]) -> Callees:
    """For the methods of these names in each of the classes."""
    return Callees(list(product(classes, names)))


def _slots_along(table: Mapping[str, Any], chain: Sequence[str], caller: str | None) -> Iterator[_Slot]:
    """NumPy's random numbers are left out, since we draw them through the same functions."""
    for depth, name in enumerate(chain):
        value = table.get(name)
        if value is sys.modules["numpy.random"]:
            return
        if callable(value):
            yield _Slot(table, name, ".".join(chain[: depth + 1]), caller is None, caller)
        if not ismodule(value):
            return
        table = vars(value)


def _value(slot: _Slot) -> Any:
    value = slot.table.get(slot.name)
    return value.__func__ if type(value) is staticmethod else value


def _is_original(slot: _Slot) -> bool:
    value = _value(slot)
    if not callable(value):
        return type(value).__name__ != "partialmethod"
    if isfunction(value) and is_patch(value):
        return False
    # A mock or a `partial` is an object of another package's class.
    home = _package(value if isclass(value) or isfunction(value) else type(value))
    is_known = home in (*LIBRARIES, "builtins") or (home in sys.stdlib_module_names and hasattr(value, "__name__"))
    return is_known and (not slot.goes_by_name or getattr(value, "__name__", slot.name) == slot.name)


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]
