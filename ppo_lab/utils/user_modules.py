"""Finds the user's own modules that some code imports, or that a setting names. Imports neither torch nor SB3.

A run keeps copies of them, and an edit to one makes a new arm.
"""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, decode_source, resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any, NamedTuple

from ppo_lab.errors import UsageError
from ppo_lab.users_code import INSTALLED, is_own_file

_NAMES_CODE = re.compile(r"([^\W\d][\w.]*)(:[\w./-]+|\.\w+)")


class UserModule(NamedTuple):
    """One file of the user's code, as it was when it was loaded."""

    name: str
    path: Path
    source: str

    @property
    def file_name(self) -> str:
        """Its path below the folder that it is imported from, such as `tools/losses.py`."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.path.name == "__init__.py" else ".py")


# What the variants loaded so far have imported, by module name.
_imported: dict[str, UserModule] = {}
# For each module that a setting has named, all those that came with it.
_named: dict[str, tuple[UserModule, ...]] = {}
# The text of each imported module when we first saw it. A reload gives the module another spec.
_running: dict[str, tuple[object, UserModule]] = {}


def read_source(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"Cannot read the file {path}: {error}") from error


def prepare_imports(folder: Path) -> None:
    """Let a variant in `folder` import the modules beside it and in the working directory, as they are now.

    Installed packages take precedence. Python caches imported modules. So if a module of an earlier variant has been
    edited, or its name now leads to another file, all such modules are dropped from that cache.
    """
    last = max((index for index, entry in enumerate(sys.path) if INSTALLED & {*Path(entry).parts}), default=-1)
    ours = list(dict.fromkeys([str(folder), os.getcwd()]))
    sys.path[last + 1 :] = [*ours, *(entry for entry in sys.path[last + 1 :] if entry not in ours)]
    invalidate_caches()
    if _drop_if_outdated(_imported.values()):
        _imported.clear()


def import_current(name: str) -> ModuleType:
    """Import a module that a setting names: again, if it is the user's and has been edited since."""
    forget_outdated([name])
    module = import_module(name)
    if name not in _named:
        _named[name] = running_modules([name])
    return module


def forget_outdated(names: Collection[str]) -> None:
    """Make Python import these modules' packages anew, if a setting has named them before and they have changed."""
    packages = {name.partition(".")[0] for name in names}
    for known in [each for each in _named if each.partition(".")[0] in packages]:
        if _drop_if_outdated(_named[known]):
            del _named[known]


def _drop_if_outdated(modules: Collection[UserModule]) -> bool:
    if not any(is_edited(module) or _search(module.name) not in (None, module.path) for module in modules):
        return False
    for module in modules:
        for name in with_parents(module.name):
            sys.modules.pop(name, None)
        with suppress(OSError):  # bytecode goes stale unnoticed if an edit keeps the size and mtime
            os.unlink(cache_from_source(module.path))
    invalidate_caches()
    return True


def is_edited(module: UserModule) -> bool:
    return not module.path.is_file() or read_source(module.path) != module.source


def imported_by(source: str, package: str | None = None) -> tuple[UserModule, ...]:
    """The user's modules that this code imports, with those that they import. Imports inside functions count too."""
    return _with_imports(_imported_names(source, package))


def running_modules(names: Iterable[str]) -> tuple[UserModule, ...]:
    """Those of these modules that are the user's, with those that they import. Each has the text that is in effect."""
    return tuple(map(_as_first_seen, _with_imports(each for name in names for each in with_parents(name))))


def current_file(name: str) -> Path | None:
    """The file of the user's that a new import of this module would run, or else the one that it came from."""
    path = _search(name)
    return path if path is not None and is_own_file(str(path)) else _users_file(name)


def is_in_effect(name: str, source: str) -> bool:
    """Whether importing a module, or using the one that has been imported, runs this text."""
    paths = {current_file(name), _users_file(name)}
    modules = [UserModule(name, path, read_source(path)) for path in paths if path is not None]
    return bool(modules) and all(each.source == _as_first_seen(each).source == source for each in modules)


def modules_named_in(value: Any) -> Iterator[str]:
    """The module of each text like "module:name" or "module.name" in some JSON, whether it exists or not."""
    if isinstance(value, (dict, list)):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from modules_named_in(each)
    elif isinstance(value, str) and (found := _NAMES_CODE.fullmatch(value)) and not os.path.exists(value):
        yield found[1]


def _as_first_seen(module: UserModule) -> UserModule:
    if (spec := getattr(sys.modules.get(module.name), "__spec__", None)) is None:
        return module
    if _running.get(module.name, (None,))[0] is not spec:
        path = _users_file(module.name) or module.path
        _running[module.name] = spec, UserModule(module.name, path, read_source(path))
    return _running[module.name][1]


def _with_imports(names: Iterable[str]) -> tuple[UserModule, ...]:
    found: dict[str, UserModule] = {}
    waiting, seen = list(names), {"__main__"}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if name.endswith(".*"):
            waiting += _modules_of(name.removesuffix(".*"))
        if (path := _users_file(name)) is not None:
            module = found[name] = UserModule(name, path, read_source(path))
            waiting += _imported_names(module.source, name if path.name == "__init__.py" else name.rpartition(".")[0])
    return tuple(found[name] for name in sorted(found))


def note_imported(modules: tuple[UserModule, ...]) -> None:
    _imported.update({module.name: module for module in modules})


@cache
def _imported_names(source: str, package: str | None) -> frozenset[str]:
    """In `from a import b`, b may be a module, so it counts as one. "a.*" stands for every module of the package a."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
                names += [name for first in node.args[:1] if (name := _name_in(first))]
    return frozenset(each for name in names for each in with_parents(name))


def _name_in(argument: ast.expr) -> str | None:
    """The module that an argument of `import_module` names. f"losses.{kind}" may be any module of its package."""
    if isinstance(argument, ast.Constant):
        return str(argument.value)
    start = re.match(r"""f?['"]([\w.]+)\.""", ast.unparse(argument))
    return None if start is None else f"{start[1]}.*"


def _modules_of(package: str) -> list[str]:
    folders = [
        os.path.join(folder, *package.split(".")) for folder in sys.path if not INSTALLED & {*Path(folder).parts}
    ]
    return [module.name for module in iter_modules(folders, f"{package}.")]


def with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _users_file(name: str) -> Path | None:
    """The file of a module, unless that is part of Python or of an installed package."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        path = None if file is None else Path(file).absolute()
    else:
        path = _search(name)
    if path is None or path.suffix != ".py" or not is_own_file(str(path)):
        return None
    return path if path.is_file() else None


def _search(name: str) -> Path | None:
    """The file that a new import of `name` would run. Nothing is imported."""
    folders, origin = sys.path, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        # A package without an __init__.py lists its folders lazily, through its imported parent.
        is_package = spec.submodule_search_locations is not None
        folders, origin = [os.path.join(folder, part) for folder in folders if is_package], spec.origin
    return None if origin is None else Path(origin).absolute()
