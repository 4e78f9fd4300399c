"""Tells the user's code from that of the libraries whose behaviour we know. It imports none of them."""

import sysconfig
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from importlib.util import find_spec
from inspect import isfunction, unwrap
from pathlib import Path
from types import FunctionType
from typing import Any

LIBRARIES = ("ppo_lab", "torch", "stable_baselines3", "sb3_contrib", "numpy", "gymnasium")
INSTALLED = frozenset({"site-packages", "dist-packages"})
# The classes of these modules run only their own code. Others of torch's wrap the user's, as TorchScript's do.
_PLAIN_MODULES = (
    *("torch.nn.modules.", "torch.optim.", "torch.distributions."),
    *("stable_baselines3.", "sb3_contrib.", "ppo_lab."),
)


def runs_users_code(*objects: object) -> bool:
    """Whether any of these layers, optimizers, callbacks or environments is of the user's class, or has a patch."""
    return any(not is_library_class(type(each)) or patched_method(each) for each in objects)


def is_library_class(kind: type) -> bool:
    return kind.__module__.startswith(_PLAIN_MODULES)


@cache
def is_users_file(filename: str) -> bool:
    """Whether a file is part of neither Python nor one of `LIBRARIES`."""
    path = Path(filename)
    in_stdlib = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    generated = filename.startswith("<frozen")
    return not (in_stdlib or generated or any(path.is_relative_to(root) for root in _library_roots()))


@cache
def is_own_file(filename: str) -> bool:
    """Whether a file is the user's, and not part of an installed package either."""
    return is_users_file(filename) and INSTALLED.isdisjoint(Path(filename).parts)


def patched_method(instance: object, only: Iterable[str] | None = None) -> str | None:
    """The name of a method that was replaced, on this instance or on a library's class. None if there is none."""
    kind = type(instance)
    for name, value in _members(instance, only):
        is_foreign = callable(value) and not type(value).__module__.startswith("ppo_lab.")
        if is_foreign and (isfunction(getattr(kind, name, None)) or name == "_compiled_call_impl"):
            return name
    return _patched_on_class(kind, only)


def _patched_on_class(kind: type, only: Iterable[str] | None) -> str | None:
    for base in _library_bases(kind):
        for name, value in _members(base, only):
            if type(value) is FunctionType and is_patch(value):
                return name
    return None


@lru_cache(maxsize=256)
def _library_bases(kind: type) -> list[type]:
    return list(filter(is_library_class, kind.__mro__))


@cache
def _library_roots() -> tuple[Path, ...]:
    return tuple(Path(spec.origin).parent for spec in map(find_spec, LIBRARIES) if spec and spec.origin)


@lru_cache(maxsize=4096)
def is_patch(function: Callable[..., Any]) -> bool:
    """Whether a function is the user's, or wraps one of the user's, as a decorator such as `torch.no_grad` does."""
    return _is_users(unwrap(function, stop=_is_users))


def _members(owner: object, only: Iterable[str] | None) -> Iterable[tuple[str, object]]:
    table = vars(owner)
    return table.items() if only is None else [(name, table[name]) for name in only if name in table]


def _is_users(function: object) -> bool:
    return isfunction(function) and is_users_file(function.__code__.co_filename)
