"""The `Guard`, which says whether the Python values that a capture froze have changed, and can put them back."""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from operator import call, is_
from typing import Any, Self

import torch
from torch import Tensor, nn

from ppo_lab.capture.code_search import CodeSearch
from ppo_lab.capture.search import MODULE_TABLES, AttributeSearch, Scope, Search
from ppo_lab.users_code import is_library_class


class Guard:
    """Some Python values as they are now. Comparing them later takes microseconds, and runs none of the user's code.

    Of a tensor, it holds the address and the layout. New numbers in the same tensor are no change.
    """

    def __init__(self, search: Search) -> None:
        self.incomparable = search.incomparable
        """Names something that the code can read and that cannot be compared, such as a clock, a file or a C object."""
        self.outside_state = search.outside_state
        """Names one of those that is known to change by itself, as a clock or a file does."""
        self.may_use_global_generators = search.finds_global_generator
        """Whether the code may draw from Python's or NumPy's generator, or set the state of torch's."""
        self.may_print = search.finds_print
        self.may_catch = search.finds_handler or bool(search.incomparable)
        """Whether the user's code may recover from an error."""
        self.torch_generators = search.torch_generators
        self.names = search.names
        """The attributes that the user's code mentions."""
        self.tensors: list[Any] = [each for each in search.seen.values() if type(each) in (Tensor, nn.Parameter)]
        self._seen, self._class_tables = set(search.seen), search.class_tables
        self._copies, self._undos = search.copies, search.undos
        self._objects, self._summaries = search.objects, search.summaries
        self._saved_objects, self._saved_summaries = self._objects.read(), self._summaries.read()

    @classmethod
    def of_code(cls, scope: Scope, device: torch.device) -> Self:
        """Guards what the scope's methods can read: attributes, globals, closures, and whatever those lead to."""
        return cls(CodeSearch(scope, device).run())

    @classmethod
    def of_attributes(cls, scope: Scope, in_layers: bool = True, also: Callable[[], Any] = tuple) -> Self:
        """Guards all that the owners hold, read or not: their layers, tensors, hooks, methods and other attributes.

        It `also` guards what that function returns.
        """
        search = AttributeSearch(scope, in_layers).run()
        search.summaries.add(call, also, ())
        return cls(search)

    @classmethod
    def of_value(cls, read: Callable[[], Any]) -> Self:
        """Guards what a function returns."""
        search = AttributeSearch(Scope(), in_layers=False)
        search.summaries.add(call, read, ())
        return cls(search)

    def __len__(self) -> int:
        """The number of values that it compares."""
        return len(self._saved_objects) + len(self._saved_summaries)

    def reaches(self, objects: Iterable[object]) -> bool:
        """Whether the code is seen to get hold of any of these. It may also do so through what is `incomparable`."""
        return not self._seen.isdisjoint(map(id, objects))

    def changed(self) -> bool:
        try:
            if self._summaries.read() != self._saved_summaries:
                return True
            objects = self._objects.read()
        except (LookupError, ValueError, RuntimeError):  # a closure cell was emptied, or a key is another tensor
            return True
        return not (all(map(is_, objects, self._saved_objects)) or all(map(same_value, objects, self._saved_objects)))

    def changed_attribute(self) -> str | None:
        """The dotted name of an attribute that has changed, or None."""
        if not self.changed():
            return None
        saved_tables = {id(live): saved for live, saved in self._copies if type(live) is dict}
        for lookups, saved, same in (
            (self._summaries, self._saved_summaries, lambda a, b: [a] == [b]),
            (self._objects, self._saved_objects, same_value),
        ):
            for function, argument, path, old in zip(
                lookups.functions, lookups.arguments, lookups.paths, saved, strict=True
            ):
                if not same(function(argument), old):
                    new_keys = argument.keys() - saved_tables[id(argument)] if id(argument) in saved_tables else ()
                    return ".".join(map(str, (*path, *sorted(new_keys, key=str)[:1])))
        return None

    def restore(self) -> None:
        """Put back the attributes, globals, closures, items of containers, arrays and generators that have changed."""
        for live, saved in self._copies:
            if not _same_items(live, saved):
                live.clear()
                (live.extend if isinstance(live, (list, deque)) else live.update)(saved)
        for undo in self._undos:
            undo()

    def without_layers(self, modules: list[nn.Module]) -> Self:
        """A quicker copy without these modules' tensors, the libraries' layers, and torch's classes of layers."""
        tables = [value for module in modules for name, value in vars(module).items() if name in MODULE_TABLES]
        layers = [part for module in modules if is_library_class(type(module)) for part in (module, vars(module))]
        tensors = [each for module in modules for each in (*module._parameters.values(), *module._buffers.values())]
        classes = [table for kind, table in self._class_tables if str(kind.__module__).startswith("torch.nn.modules")]
        skipped, other = set(map(id, (*tables, *layers, *tensors, *classes))), copy(self)
        other._objects, other._summaries = self._objects.without(skipped), self._summaries.without(skipped)
        other._saved_objects, other._saved_summaries = other._objects.read(), other._summaries.read()
        return other


def same_value(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, (int, float, str)) and a == b)


def _same_items(live: Any, saved: Any) -> bool:
    if len(live) != len(saved):
        return False
    if isinstance(live, set):
        return live == saved
    return all(map(same_value, live, saved)) and (
        not isinstance(live, dict) or all(map(same_value, live.values(), saved.values()))
    )
