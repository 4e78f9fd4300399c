"""Whether an object's code can get hold of some others."""

import gc
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ppo_lab.users_code import is_own_file
from ppo_lab.utils.bytecode import names_in

_MAX_OBJECTS = 100_000


def reaches(root: object, targets: Iterable[object]) -> bool:
    """Follows attributes, items and closures, and the globals that the user's functions name. The nearest come first.

    It never asks an instance for its `__dict__`. Python would create one, and read its attributes slower from then on.
    """
    wanted, seen, found = set(map(id, targets)), {id(root)}, [root]
    for value in islice(found, _MAX_OBJECTS):
        for each in filter(gc.is_tracked, _held_by(value)):
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return not wanted.isdisjoint(seen)


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_globals_of(value)]
    if issubclass(kind, type):
        members = [member for name, member in vars(value).items() if name != "_abc_impl"]  # that lists other classes
        return [*value.__bases__, *members] if _is_own(sys.modules.get(value.__module__)) else ()
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if issubclass(kind, (types.ModuleType, types.FrameType)):
        return ()
    return gc.get_referents(value)


def _globals_of(function: types.FunctionType) -> Iterator[Any]:
    """Of a module that it uses, it can read the attributes that it names."""
    if is_own_file(function.__code__.co_filename):
        names = names_in(function.__code__)
        for value in (*map(function.__globals__.get, names.globals), *map(sys.modules.get, names.imports)):
            is_module = type(value) is types.ModuleType and _is_own(value)
            yield from map(vars(value).get, names.attributes) if is_module else [value]


def _is_own(module: types.ModuleType | None) -> bool:
    """A notebook has no file, and a module that was loaded from a path may not be registered."""
    file = getattr(module, "__file__", None)
    return is_own_file(file) if file else module is None or module.__name__ == "__main__"
