"""Describes Python objects as JSON that is the same in every process, and differs where they would act differently.

What can be imported goes by its name, and its module is noted. Anything else, such as a lambda or a class in a script,
goes by its bytecode and the values that it reads. Imports neither torch nor SB3.
"""

import hashlib
import inspect
import json
import math
import os
import re
import sys
import types
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial, reduce
from typing import Any

import numpy as np

from ppo_lab.users_code import is_own_file
from ppo_lab.utils.assignments import assigned_by_constructors, changed_by_methods, changed_names, methods_of
from ppo_lab.utils.bytecode import names_in

MARK = " #"
"""It stands between a label and a hash."""
# The runs of one experiment differ in values of these names: seeds, clocks, and where and how they log. The last two
# are Gymnasium's second copies of a constructor's arguments.
_OF_ONE_RUN = re.compile(
    r"(^|_)(seeds?|rng|verbose|render|save|video|writer|logger|t0|timestamp|start_time)(_|$)"
    r"|(^|_)(log|logs|out|output|run|checkpoint|exp)_?(dir|path|file|name|folder|id)|name_prefix|_saved_kwargs|_ezpickle",
    re.IGNORECASE,
)
DRAWING = frozenset({"random", "np_random", "rand", "randn"})
_UNREPEATABLE = DRAWING | {"time", "perf_counter", "monotonic", "now", "uuid4", "getpid", "tempfile"}
# Of an object with a base class of one of these names, only the class counts.
_BY_CLASS = {"Env", "VecEnv", "VectorEnv", "Generator", "RandomState", "Random", "Logger", "IOBase", "_IOBase"}
# These only watch, so of their settings only the callbacks that they call count.
_WATCHERS = {"EvalCallback", "MaskableEvalCallback", "CheckpointCallback", "LogEveryNTimesteps"}
_MAX_DEPTH, _MAX_SHOWN = 16, 200


def hash_of(value: Any) -> str:
    """Of some JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def hash_of_array(array: Any) -> str:
    """Of an array or a tensor."""
    if hasattr(array, "detach"):
        dense = array.detach().cpu().to_dense()
        array = (dense.float() if str(dense.dtype) == "torch.bfloat16" else dense).numpy()
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:12]


class Fingerprints:
    """Describes values, and notes where their code is. The objects in `own` count by their class alone.

    A path in or beside the `run_dir` counts without it.
    """

    def __init__(self, own: Collection[object] = (), run_dir: str | None = None, with_tensors: bool = True) -> None:
        self._with_tensors = with_tensors
        self.modules: set[str] = set()
        """The names of the modules from which something is imported."""
        self.scripts: set[str] = set()
        """The user's files that define something that cannot be imported."""
        self._own, self._open = set(map(id, own)), list[int]()
        self._run_dir = None if run_dir is None else re.compile(rf"(?:.*/)?{re.escape(run_dir)}([/.].*)?")

    def of(self, value: Any, mentioned: Collection[str] = ()) -> Any:
        """Of an object or a dict with keys that the code has `mentioned`, only those count."""
        if isinstance(value, (str, os.PathLike)) and self._run_dir and (found := self._run_dir.fullmatch(str(value))):
            return f"(run){found[1] or ''}"
        if isinstance(value, (Enum, os.PathLike, complex, bytes, range, np.dtype)):
            return str(value)
        if isinstance(value, np.generic) or (isinstance(value, float) and not math.isfinite(value)):
            return value.item() if isinstance(value, np.number) and np.isfinite(value) else str(value)
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if id(value) in self._own or id(value) in self._open or len(self._open) > _MAX_DEPTH:
            return type(value).__name__
        self._open.append(id(value))
        try:
            whole = self._of_compound(value, mentioned)
        finally:
            self._open.pop()
        return whole if len(json.dumps(whole)) <= _MAX_SHOWN else _marked(type(value).__name__, whole)

    def settings_of(
        self, value: object, given: Mapping[str, Any] | None = None, changing: Collection[str] = ()
    ) -> dict[str, Any]:
        """The attributes that the constructor sets, where they are not the usual ones.

        One that other methods change counts only if it is a number that began as an argument.
        If the constructor's arguments were `given`, whatever follows from those is left out. It never reads `__dict__`,
        since Python would create one, and read the object's attributes slower from then on.
        """
        kind: Any = type(value)
        found = {}
        mentioned = {name for each in methods_of(kind) for name in _mentioned_in(each.__code__)}
        for name, [first, *others] in assigned_by_constructors(kind).items():
            reads = first.reads.union(*(each.reads for each in others))
            is_start = first.uses_arguments and isinstance(getattr(value, name, None), (int, float))
            is_changing = name in changing or (name in changed_by_methods(kind) and not is_start)
            if is_changing or reads & _UNREPEATABLE or is_of_one_run(name, *reads):
                continue
            is_derived = bool(others) or (first.parameter is None and first.usual is inspect.Parameter.empty)
            if is_derived and (given is not None or not (others or first.uses_arguments)):
                continue
            now = self.of(getattr(value, name, None), mentioned)
            usual = (given or {}).get(first.parameter or "", first.usual)
            if is_derived or usual is inspect.Parameter.empty or now != self.of(usual, mentioned):
                found[name] = now
        return found

    def _of_compound(self, value: Any, mentioned: Collection[str]) -> Any:
        if isinstance(value, Mapping):
            return self._of_table(value, mentioned)
        if isinstance(value, (list, tuple, deque, set, frozenset)):
            items = [self.of(item, mentioned) for item in value]
            return sorted(items, key=str) if isinstance(value, (set, frozenset)) else items
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, (type, types.FunctionType)):
            return self._of_definition(value)
        if isinstance(value, partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.of([value.__func__, value.__self__])
        if isinstance(value, (staticmethod, classmethod, property)):
            return self.of(value.fget if isinstance(value, property) else value.__func__)
        return self._of_instance(value, mentioned)

    def _of_table(self, table: Mapping[Any, Any], mentioned: Collection[str] = ()) -> dict[str, Any]:
        """A key that is not mentioned may still be computed, unless the table has a seed, as a script's flags do."""
        keys = [key for key in table if not is_of_one_run(str(key))]
        keys = [key for key in keys if key in mentioned] if mentioned and len(keys) < len(table) else keys
        return {str(self.of(key)): self.of(table[key], mentioned) for key in keys}

    def _of_instance(self, value: Any, mentioned: Collection[str]) -> Any:
        kind: Any = type(value)
        bases, name = {base.__name__ for base in kind.__mro__}, self.of(kind)
        if "Tensor" in bases and not self._with_tensors:
            return name
        if "Tensor" in bases or isinstance(value, np.ndarray):
            return self.of(value.tolist()) if value.dtype == object else f"array{MARK}{hash_of_array(value)}"
        if bases & _BY_CLASS:
            return name
        if "BaseAlgorithm" in bases:
            return self.of(getattr(value, "policy", None))
        if "Module" in bases and hasattr(value, "state_dict"):
            held = [self.of(type(each)) for each in value.modules()], repr(value), self.of(value.state_dict())
        elif kind.__name__ in _WATCHERS:
            return self.of([x for each in ("callback", "callback_on_new_best") if (x := getattr(value, each, None))])
        elif "Space" in bases or not hasattr(value, "__dict__"):
            return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
        elif assigned_by_constructors(kind) and not hasattr(kind, "__dataclass_fields__"):
            held = self.settings_of(value)  # type: ignore[assignment]
        else:
            held = self._of_table(vars(value), mentioned)  # type: ignore[assignment]
        shown = ", ".join(f"{key}={each}" for key, each in held.items()) if isinstance(held, dict) else ""
        return _marked(f"{kind.__name__}({shown[: _MAX_SHOWN // 2]})", [name, held]) if held else name

    def _of_definition(self, value: Any) -> str:
        module, name = str(value.__module__), value.__qualname__
        if module.startswith("_variant_"):  # a variant's file counts as a whole
            return name
        if is_importable(value):
            self.modules |= {str(each.__module__) for each in getattr(value, "__mro__", [value])}
            return name if not _is_own_module(module) else f"{module}:{name}"
        if isinstance(value, type):
            changed = changed_by_methods(value)
            members = {
                key: each
                for key, each in vars(value).items()
                if key not in changed and (inspect.isfunction(each) or not key.startswith(("__", "_abc_")))
            }
            held = {
                key: self._of_function(x, changed) if inspect.isfunction(x) else self.of(x)
                for key, x in members.items()
            }
            return _marked(value.__name__, [self.of(value.__bases__), held])
        return _marked(value.__name__, self._of_function(value))

    def _of_function(self, function: Any, changing: Collection[str] = ()) -> list[Any]:
        code, reads = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                reads[name] = cell.cell_contents
        if is_own := is_own_file(code.co_filename):
            self.scripts.add(code.co_filename)
            self.modules |= names_in(code).imports
            reads |= {name: function.__globals__[name] for name in names_in(code).globals & function.__globals__.keys()}
        positional = code.co_varnames[: code.co_argcount]
        reads |= dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        reads |= function.__kwdefaults__ or {}
        skipped = {*changed_names(code), *changing, "__class__"}
        values = {
            name: self.of(value, _mentioned_in(code))
            for name, value in sorted(reads.items())
            if not is_of_one_run(name) and (name not in skipped or isinstance(value, types.ModuleType))
        }
        return [_bytecode(code) if is_own else code.co_qualname, values]


def _marked(label: str, content: Any) -> str:
    return f"{label}{MARK}{hash_of(content)}"


def is_of_one_run(*names: str) -> bool:
    return any(map(_OF_ONE_RUN.search, names))


def _mentioned_in(code: types.CodeType) -> frozenset[str]:
    return names_in(code).attributes | names_in(code).strings


def is_importable(value: Any) -> bool:
    if str(value.__module__).startswith(("__main__", "_variant_")):
        return False
    with suppress(AttributeError, KeyError):
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    return value.__module__ == "builtins"


def _is_own_module(name: str) -> bool:
    return is_own_file(getattr(sys.modules.get(name), "__file__", None) or __file__)


def _bytecode(value: Any) -> Any:
    """A code object without its name and its place in a file, or one of its constants."""
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, list(map(_bytecode, value.co_consts))]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
