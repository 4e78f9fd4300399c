"""Finds the Python values that a user's code can read, for a `Guard`.

The search starts from some objects and methods. It reads each function's bytecode for the globals and attributes that
it names, and follows those into closures, containers, modules, objects and further functions. Attributes are matched
by name alone, so the search may include a value that is never read. That costs time, and is never wrong.
"""

import builtins
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from operator import attrgetter, call
from pathlib import Path, PosixPath, PurePath, WindowsPath
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions.kl import _KL_REGISTRY

from ppo_lab.capture.search import CONTAINERS, Scope, Search
from ppo_lab.users_code import LIBRARIES, is_library_class, is_users_file
from ppo_lab.utils.bytecode import has_handler, names_in

# Past this many values, comparing them is no longer much cheaper than running the code.
_MAX_VALUES = 20_000

_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range, slice),
    types.GetSetDescriptorType,  # such as `object.__class__`
    *(np.number, np.bool_, np.dtype, np.ufunc, np.finfo, torch.dtype, torch.device, torch.finfo, torch.memory_format),
    *(torch.library.CustomOpDef, torch._ops.OpOverload, torch._ops.OpOverloadPacket),  # `Graph` searches these itself
)
# What these hold is in attributes that `vars` does not show.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
}
# The results of these packages' functions depend on their arguments alone, except for the functions named next.
_PURE_PACKAGES = {
    *LIBRARIES,
    *("builtins", "math", "abc", "argparse", "bisect"),
    *("collections", "contextlib", "enum", "functools", "itertools", "types", "typing", "warnings", "operator"),
    *("_abc", "_bisect", "_collections", "_functools", "_operator", "_warnings"),
}
_IMPURE_FUNCTIONS = {
    *("open", "input", "attrgetter", "RandomState"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "default_rng", "initial_seed", "get_default_dtype"),
}
# A path is a constant, unless the code calls one of these methods.
_FILE_ACCESS = set(dir(Path)) - set(dir(PurePath))
# These can run code that the search never sees.
_RUN_OTHER_CODE = {"eval", "exec", "globals", "locals", "__import__", "import_module", "methodcaller"}
# Code that uses one of these can read an attribute without naming it.
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "format", "format_map", "__dict__", "__getattribute__"}
# Torch calls the methods, and reads the attributes, of subclasses of these.
_TORCH_INTERFACES = (torch.distributions.Distribution, torch.distributions.Transform, torch.autograd.Function)
# Python calls these methods for operators and built-in functions, so code uses them without naming them.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_SPECIAL_METHODS = {
    f"__{name}__"
    for name in (
        *("call", "getattr", "getattribute", "get", "getitem", "missing", "len", "iter", "next", "reversed"),
        *("contains", "bool", "int", "float", "index", "str", "format", "abs", "neg", "pos", "invert", "round"),
        *("eq", "ne", "lt", "le", "gt", "ge", "enter", "exit", "array", "torch_function"),
        *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    )
}
# `nn.Module` finds these through its `__dict__`, and `functools.wraps` sets the last.
_UNNAMED_ATTRIBUTES = {"_parameters", "_buffers", "_modules", "__wrapped__"}


class _Namespace(NamedTuple):
    """The attributes of an object, a class or a module: which of them matter, and which have been searched."""

    table: Mapping[str, Any]
    wanted: Callable[[str], bool]
    followed: set[str]


class CodeSearch(Search):
    """Follows the values that the scope's methods can read."""

    MAX_ITEMS = _MAX_VALUES

    def __init__(self, scope: Scope, device: torch.device) -> None:
        super().__init__(scope, device)
        self._finds_path = self._reflects = False
        self._libraries_names = _SPECIAL_METHODS | _UNNAMED_ATTRIBUTES
        self._namespaces: dict[int, _Namespace] = {}

    def run(self) -> Self:
        """Each function adds names, and a name may lead to more functions, so repeat until nothing is new."""
        if self._scope.methods:
            # `kl_divergence` finds a user's formula in this registry, so no code names it.
            self._summarize(lambda registry: list(registry.values()), _KL_REGISTRY)
            formulas = [each for each in _KL_REGISTRY.values() if str(each.__module__).split(".")[0] not in LIBRARIES]
            self._reach([*self._scope.owners, *formulas], "")
        while self._pending:
            while self._pending:
                if len(self.objects.functions) > _MAX_VALUES:
                    self._give_up(f"over {_MAX_VALUES:,} values")
                    return self
                value = self._pending[0][0]
                try:
                    self._visit_next()
                except Exception:  # an object of the user's may raise when it is looked at
                    self._give_up(_an_object_like(value))
            self._path = ()
            for table, wanted, followed in self._namespaces.values():
                for name in [name for name in list(table) if name not in followed and wanted(name)]:
                    followed.add(name)
                    self._follow(table.get, name)
        if self._finds_path and not _FILE_ACCESS.isdisjoint(self.names):
            self.incomparable = self.incomparable or "a file"
        return self

    def _give_up(self, what: str) -> None:
        """Note something that the search cannot look into. It might hold any code, including a random draw."""
        self.incomparable, self.finds_global_generator = self.incomparable or what, True

    def _note_library_call(self, module: str | None, name: str = "") -> None:
        """Note that the code uses a library. The search does not enter it, and goes by `_PURE_PACKAGES` instead."""
        if module in ("dataclasses", "reprlib") and name == "wrapper":  # the `__repr__` of every dataclass
            return
        package = (module or "").partition(".")[0]
        unknown = package not in _PURE_PACKAGES and package not in sys.stdlib_module_names
        what = f"{module}.{name}" if name else f"the module {module}"
        if name in _RUN_OTHER_CODE or package in ("sys", "importlib") or unknown:
            self._give_up(what)
        if package not in _PURE_PACKAGES or name in _IMPURE_FUNCTIONS:
            self.incomparable = self.incomparable or what
            self.outside_state = self.outside_state or (None if unknown else what)
        self.finds_global_generator |= module in ("random", "numpy.random", "numpy.random.mtrand", "torch.random")

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, _CONSTANTS) and not _is_users_class(type(value)):
            return
        if type(value) in _WRAPPERS:
            for name in _WRAPPERS[type(value)]:
                self._reach(getattr(value, name), name)
        elif isinstance(value, Tensor):
            self._give_up("a sparse tensor, or a subclass of Tensor")
        elif value is torch.default_generator:
            self.finds_global_generator = True
        elif type(value) in (PosixPath, WindowsPath):
            self._finds_path = True
        elif type(value) is weakref.ref:  # torch's recurrent layers hold their weights so
            self._follow(call, value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif _is_compiled_function(value):
            self._visit_compiled_function(value)
        else:
            self._visit_instance(value)

    def _visit_large(self, container: Any) -> None:
        self._give_up(f"over {_MAX_VALUES:,} values")

    def _visit_tensor(self, tensor: Tensor) -> None:
        super()._visit_tensor(tensor)
        if vars(tensor):
            self._add_namespace(vars(tensor), self._may_be_read)

    def _visit_module(self, module: types.ModuleType) -> None:
        if is_users_file(vars(module).get("__file__") or __file__) or module.__name__ == "__main__":
            self._add_namespace(vars(module), self._may_be_read)
        else:
            self._note_library_call(module.__name__)
            if module.__name__.partition(".")[0] in _PURE_PACKAGES:
                self._add_namespace(vars(module), self.names.__contains__, may_grow=True)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, names = function.__code__, names_in(function.__code__)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":  # it serves `super()`, and the object's classes are searched anyway
                with suppress(ValueError):  # the cell is empty
                    self._follow(attrgetter("cell_contents"), cell)
                    self.undos.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        if not is_users_file(code.co_filename):
            self._note_library_call(function.__globals__.get("__name__"), code.co_name)
            self._libraries_names |= names.attributes
            return
        self.names |= names.attributes | names.strings
        self.finds_handler |= has_handler(code)
        self._reflects |= not _REFLECTION.isdisjoint(names.attributes)
        if "__subclasses__" in names.attributes:
            self._give_up("a list of subclasses")
        self._watch(attrgetter("__code__"), function)
        for name in ("__defaults__", "__kwdefaults__"):
            self._follow(attrgetter(name), function)
        self._add_namespace(vars(function), self._may_be_read)
        for name in names.globals:
            self._follow(function.__globals__.get, name)
            if name in function.__globals__:
                self.undos.append(partial(function.__globals__.__setitem__, name, function.__globals__[name]))
            else:
                self._follow(vars(builtins).get, name)
        for name in names.imports:
            absolute = resolve_name(name, function.__globals__.get("__package__"))
            for module in {absolute, absolute.partition(".")[0]}:
                self._follow(sys.modules.get, module)

    def _visit_compiled_function(self, function: Any) -> None:
        bound_to, name = getattr(function, "__self__", None), function.__name__
        self._reflects |= name in _REFLECTION
        self.finds_print |= function is print
        if bound_to is None or isinstance(bound_to, types.ModuleType):
            home = getattr(function, "__objclass__", function)
            self._note_library_call(getattr(home, "__module__", None), name)
        else:
            self._reach(bound_to, "__self__")

    def _visit_class(self, kind: type) -> None:
        """The code refers to the class itself, so it may make an instance."""
        if _is_users_class(kind):
            self._libraries_names |= {"__init__", "__new__"}
            self._add_members(kind)
            self._add_members(type(kind))
        else:
            self._note_library_call(kind.__module__, kind.__name__)
            self._add_namespace(vars(kind), self.names.__contains__)

    def _visit_instance(self, value: Any) -> None:
        if isinstance(value, CONTAINERS):
            self._visit_container(value)
        if not all(map(_shows_its_state, type(value).__mro__)):
            self._give_up(_an_object_like(value))
            return
        self._watch(type, value)
        scratch = self._scope.scratch_of(value)
        if scratch and is_library_class(type(value)):  # its methods would only add names that lead far afield
            return
        self._add_members(type(value))
        if hasattr(value, "__dict__"):
            self._watch(vars, value)
            wanted = bool if isinstance(value, _TORCH_INTERFACES) else self._may_be_read
            self._add_namespace(vars(value), lambda name: name not in scratch and wanted(name), may_grow=bool(scratch))

    def _add_members(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_users_class(base) and issubclass(base, _TORCH_INTERFACES):
                self._add_namespace(vars(base), lambda name: self._is_named(name) or _is_ordinary(name), base)
            elif not _is_compiled_class(base):
                self._add_namespace(vars(base), self._may_be_read if _is_users_class(base) else self._is_named, base)

    def _add_namespace(
        self, table: Mapping[str, Any], wanted: Callable[[str], bool], of: type | None = None, may_grow: bool = False
    ) -> None:
        """A new key may hide an attribute of a class, so the keys are compared too.

        `of` is the class whose table this is. A library's module `may_grow`, since each import adds to it.
        """
        key = id(table if of is None else of)  # `vars` of a class is a new object each time
        if key not in self._namespaces:
            self._namespaces[key] = _Namespace(table, wanted, set())
            if of is not None:
                self.class_tables.append((of, table))
            if not may_grow:
                self._summarize(tuple if of is None or _is_users_class(of) else len, table)

    def _is_named(self, name: str) -> bool:
        return name != "__dict__" and (name in self.names or name in self._libraries_names)

    def _may_be_read(self, name: str) -> bool:
        return self._is_named(name) or (self._reflects and _is_ordinary(name))


def _an_object_like(value: object) -> str:
    return f"an object of the class {type(value).__module__}.{type(value).__qualname__}"


def _is_ordinary(name: str) -> bool:
    """Whether an attribute is the user's, and not part of Python's own machinery."""
    return not name.startswith(("__", "_abc_"))


def _is_compiled_function(value: object) -> bool:
    """Written in C or Cython. The descriptor of a `__slots__` entry is not one: it stands for hidden state."""
    kinds = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
    return isinstance(value, kinds) or type(value).__name__ in ("cython_function_or_method", "_ArrayFunctionDispatcher")


@lru_cache(maxsize=1024)
def _is_compiled_class(kind: type) -> bool:
    immutable_type = 1 << 8
    return bool(kind.__flags__ & immutable_type) or any(
        isinstance(member, types.WrapperDescriptorType) and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def _is_users_class(kind: type) -> bool:
    if _is_compiled_class(kind):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is None or is_users_file(file)


def _shows_its_state(kind: type) -> bool:
    """Whether all that this class adds to an instance is in `vars`, or is a container's items."""
    plain = (object, types.SimpleNamespace, int, float, str, *CONTAINERS)
    named_tuple_field = type(_Namespace.table)
    return kind in (*plain, Generic, named_tuple_field) or not _is_compiled_class(kind)
