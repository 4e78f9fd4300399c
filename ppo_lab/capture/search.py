"""The one walk over Python objects, which lists what a `Guard` compares and restores.

`Search` knows how to compare plain data. Its two subclasses differ in which attributes they follow from an object:
`AttributeSearch` all of them, and `CodeSearch`, in `code_search.py`, those that some code can read.
"""

import random
import sys
import types
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from inspect import isclass, isfunction, isroutine
from operator import attrgetter, call
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lab.users_code import is_library_class, is_users_file

CONTAINERS = (dict, OrderedDict, defaultdict, types.MappingProxyType, list, tuple, torch.Size, deque, set, frozenset)
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]
MODULE_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}
"""The attributes in which any module keeps its parameters, buffers, submodules and hooks."""
_READ_BY_A_CALL = {"_parameters", "_buffers", "_modules", *MODULE_HOOKS}
_MAX_ARRAY_BYTES = 2**20
_TENSOR_FLAGS = attrgetter("shape", "dtype", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(frozen=True)
class Scope:
    """The objects whose code and attributes a function may use."""

    owners: Sequence[object] = ()
    methods: Collection[str] = ()
    """The names through which it calls into them. Leave this empty if it runs only the libraries' own code."""
    scratch: Mapping[type, Collection[str]] = field(default_factory=dict)
    """For some classes, the attributes whose changes do not count, as when every call overwrites them."""

    def modules(self) -> list[nn.Module]:
        return [module for owner in self.owners if isinstance(owner, nn.Module) for module in owner.modules()]

    def scratch_of(self, value: object) -> set[str]:
        return {name for kind, names in self.scratch.items() if isinstance(value, kind) for name in names}


class Lookups:
    """Calls with one argument each, and what each reads. They are kept in three lists so that `map` can make them."""

    def __init__(self) -> None:
        self.functions: list[Callable[[Any], Any]] = []
        self.arguments: list[Any] = []
        self.paths: list[tuple[Any, ...]] = []

    def add(self, function: Callable[[Any], Any], argument: Any, path: tuple[Any, ...]) -> None:
        self.functions.append(function)
        self.arguments.append(argument)
        self.paths.append(path)

    def without(self, skipped: set[int]) -> Self:
        """The calls that neither take one of the objects with these ids, nor are a method of one."""
        kept = type(self)()
        for function, argument, path in zip(self.functions, self.arguments, self.paths, strict=True):
            if id(argument) not in skipped and id(getattr(function, "__self__", function)) not in skipped:
                kept.add(function, argument, path)
        return kept

    def read(self) -> list[Any]:
        return list(map(call, self.functions, self.arguments))


class Search(ABC):
    """Collects lookups, `objects` to compare by identity and `summaries` by value, and the means to undo a change."""

    MAX_ITEMS: int
    """The largest container whose items it follows."""

    def __init__(self, scope: Scope, device: torch.device) -> None:
        self.objects, self.summaries = Lookups(), Lookups()
        self.copies: list[tuple[Any, Any]] = []
        """Each list, dict, set and the like, with a copy of it."""
        self.class_tables: list[tuple[type, Mapping[str, Any]]] = []
        """Each class whose members are watched, with the view through which they are read."""
        self.undos: list[Callable[[], Any]] = []
        self.torch_generators: list[torch.Generator] = []
        """Their states are not compared, since a graph follows them."""
        self.names = set(scope.methods)
        """The attributes that the user's code mentions."""
        self.incomparable: str | None = None
        self.outside_state: str | None = None
        self.finds_global_generator = self.finds_print = self.finds_handler = False
        self._scope, self._device = scope, device
        self.seen: dict[int, object] = {}
        self._pending: deque[tuple[Any, tuple[Any, ...]]] = deque()
        self._path: tuple[Any, ...] = ()  # from an owner to the value that is being visited

    @abstractmethod
    def run(self) -> Self:
        """Search from the scope's owners."""

    @abstractmethod
    def _visit_object(self, value: Any) -> None:
        """Visit anything that is not plain data."""

    @abstractmethod
    def _visit_large(self, container: Any) -> None:
        """Visit a container of over `MAX_ITEMS` items."""

    def _follow(self, lookup: Callable[[Any], Any], argument: Any) -> None:
        self._reach(lookup(argument), argument)
        self._watch(lookup, argument)

    def _watch(self, lookup: Callable[[Any], Any], argument: Any) -> None:
        self.objects.add(lookup, argument, (*self._path, argument))

    def _reach(self, value: Any, name: Any) -> None:
        if type(value) not in (type(None), bool, int, float, str):
            self._pending.append((value, (*self._path, name)))

    def _summarize(self, summary: Callable[[Any], Any], value: Any) -> None:
        self.summaries.add(summary, value, self._path)

    def _visit_next(self) -> None:
        value, self._path = self._pending.popleft()
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value
        kind = type(value)
        if kind in CONTAINERS:
            self._visit_container(value)
        elif kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
            self._visit_tensor(value)
        elif kind is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and value.dtype != object:
            self._summarize(lambda array: (array.shape, array.dtype, array.tobytes()), value)
            self.undos.append(partial(_refill_array, value, value.copy()))
        elif kind is np.random.Generator:
            self._visit_generator(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
        elif kind is np.random.RandomState and value is not np.random.mtrand._rand:
            self._visit_generator(value.get_state, value.set_state)
        elif kind is random.Random and value is not random._inst:
            self._visit_generator(value.getstate, value.setstate)
        elif kind is torch.Generator and value is not torch.default_generator:
            self.torch_generators.append(value)
        else:
            self._visit_object(value)

    def _visit_container(self, container: Any) -> None:
        if len(container) > self.MAX_ITEMS:
            return self._visit_large(container)
        if isinstance(container, (list, deque, dict, set)):
            self.copies.append((container, copy(container)))
        if isinstance(container, (tuple, frozenset)):
            for index, item in enumerate(container):
                self._reach(item, index)
        elif isinstance(container, (list, deque)):
            self._summarize(len, container)
            for index in range(len(container)):
                self._follow(container.__getitem__, index)
        else:
            self._summarize(tuple if container else len, container)
            for key in container:
                self._reach(key, key)
                if not isinstance(container, set):
                    self._follow(container.get, key)

    def _visit_tensor(self, tensor: Tensor) -> None:
        """A graph reads a tensor's contents at each replay, so only its address and layout count.

        The exception is a 0-dim tensor on the host when the device is a GPU. A kernel is given that as a number.
        """
        if tensor.is_cpu:  # its place, as `place_of` has it, without a call of Python
            self.objects.add(Tensor.untyped_storage, tensor, self._path)
        for summary in (Tensor.storage_offset if tensor.is_cpu else Tensor.data_ptr, Tensor.stride, _TENSOR_FLAGS):
            self._summarize(summary, tensor)
        if tensor.ndim == 0 and tensor.is_cpu and self._device.type != "cpu":
            self._summarize(Tensor.item, tensor)

    def _visit_generator(self, read_state: Callable[[], Any], write_state: Callable[[Any], Any]) -> None:
        self._summarize(lambda read: repr(read()), read_state)
        self.undos.append(partial(write_state, read_state()))


class AttributeSearch(Search):
    """Follows every attribute of the owners and their submodules, a few levels deep into the user's own objects.

    Without `in_layers`, it only notes which objects the attributes of the libraries' own layers are.
    """

    MAX_ITEMS = 1000
    _MAX_DEPTH = 5

    def __init__(self, scope: Scope, in_layers: bool) -> None:
        super().__init__(scope, torch.device("cpu"))
        self._in_layers = in_layers

    def run(self) -> Self:
        owners = [*self._scope.modules(), *self._scope.owners]
        for owner in {id(owner): owner for owner in owners}.values():
            self.seen[id(owner)], self._path = owner, (type(owner).__name__,)
            self._visit_attributes(owner)
        for hooks in GLOBAL_HOOKS:
            self._summarize(len, hooks)
        while self._pending:
            self._visit_next()
        return self

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, CONTAINERS):
            self._visit_container(value)
        elif len(self._path) <= self._MAX_DEPTH and (self._is_scratched(value) or _is_plain_object(value)):
            self._visit_attributes(value)

    def _visit_large(self, container: Any) -> None:
        if isinstance(container, (list, deque, dict, set)):
            self.copies.append((container, copy(container)))
            self._summarize(lambda live: list(map(id, live.values() if isinstance(live, dict) else live)), container)

    def _visit_attributes(self, value: Any) -> None:
        table, scratch = vars(value), self._scope.scratch_of(value)
        self.copies.append((table, dict(table)))
        self._summarize(len if scratch <= table.keys() else lambda live: len(live.keys() - scratch), table)
        is_shallow = not self._in_layers and isinstance(value, nn.Module) and is_library_class(type(value))
        for name in [name for name in table if name not in scratch]:
            if isinstance(value, nn.Module) and name in MODULE_TABLES:
                if name in _READ_BY_A_CALL:
                    self._pending.append((table[name], self._path))
            elif is_shallow and not self._is_scratched(table[name]):
                self._watch(table.get, name)
            else:
                self._follow(table.get, name)
        for kind in self._new_classes_of(value):  # a method can be replaced on any class
            for name, member in vars(kind).items():
                if isfunction(member) and not name.startswith("_"):
                    self._watch(vars(kind).get, name)

    def _is_scratched(self, value: object) -> bool:
        return isinstance(value, tuple(self._scope.scratch)) and not isinstance(value, nn.Module)

    def _new_classes_of(self, value: object) -> Iterator[type]:
        for kind in type(value).__mro__:
            if kind is not nn.Module and id(kind) not in self.seen:
                self.seen[id(kind)] = kind
                yield kind


def _is_plain_object(value: object) -> bool:
    """Whether an object is the user's own data, or just arrays and numbers. A logger, a queue or a layer is neither."""
    if isinstance(value, (Tensor, nn.Module, torch.optim.Optimizer, types.ModuleType)):
        return False
    if isclass(value) or isroutine(value) or not hasattr(value, "__dict__") or type(value).__module__ == "builtins":
        return False
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    if type(value) is types.SimpleNamespace or file is None or (is_users_file(file) and "site-packages" not in file):
        return True
    held, arrays = vars(value).values(), (np.ndarray, np.generic)
    plain = (*arrays, int, float, str, tuple, type(None))
    return all(isinstance(each, plain) for each in held) and any(isinstance(each, arrays) for each in held)


def _refill_array(live: np.ndarray, saved: np.ndarray) -> None:
    if live.tobytes() != saved.tobytes():
        np.copyto(live, saved)
