"""A run's copies of the user's code, and whether two versions of it are the same. Imports neither torch nor SB3."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ppo_lab.utils.user_modules import current_file, read_source, running_modules
from ppo_lab.variant.loading import VariantSource, builtin_folder

MODULES, SCRIPTS = "code", "scripts"


class RunCode(NamedTuple):
    """The text of a run's files, by the names that their copies have."""

    variants: dict[str, str]
    imports: dict[str, str] | None
    """The user's modules that the variants import. None for a run that did not record them."""
    modules: dict[str, str] | None = None
    """The user's other modules that the run names by any route, and those that they import. They are in `MODULES`."""

    def variants_code(self) -> list[str]:
        return [_code(name, text) for name, text in self.variants.items()]

    def imports_code(self) -> list[str]:
        return [f"{name}\n{_code(name, text)}" for name, text in sorted((self.imports or {}).items())]

    def changed_files(self, now: RunCode) -> list[str]:
        """Those of `changed_variants`, and the other modules whose files have another text by now."""
        paths = {name: current_file(module_name(name)) for name in self.modules or ()}
        edited = [
            name for name, text in (self.modules or {}).items() if (path := paths[name]) and read_source(path) != text
        ]
        return self.changed_variants(now) + edited

    def changed_variants(self, now: RunCode) -> list[str]:
        """The names of the variants' files that differ in `now`, or that only one of the two has."""
        if self.variants_code() != now.variants_code():
            return list(self.variants)
        changed = set() if self.imports is None else set(self.imports_code()) ^ set(now.imports_code())
        return sorted({code.partition("\n")[0] for code in changed})


def module_name(file_name: str) -> str:
    return file_name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def sources_of(variants: Sequence[VariantSource], modules: Iterable[str] = ()) -> RunCode:
    """`modules` are the names of any others that the run uses. Those that are not the user's are passed over."""
    names = [f"{found.name}.py" for found in variants]
    names = [name if name not in names[:index] else f"{index}_{name}" for index, name in enumerate(names)]
    imports = {module.file_name: module.source for found in variants for module in found.imports}
    others = {each.file_name: each.source for each in running_modules(modules) if each.file_name not in imports}
    return RunCode({name: found.source for name, found in zip(names, variants, strict=True)}, imports, others)


def stored_sources(folder: Path, config: Mapping[str, Any]) -> RunCode | None:
    """Read a run's copies. None if one is missing."""

    def read(names: list[str] | None, place: Path = folder) -> Any:
        return None if names is None else {x: (place / x).read_text(encoding="utf-8", errors="replace") for x in names}

    try:
        variants, imports = read(config["variant_sources"]), read(config.get("variant_imports"))
        return RunCode(variants, imports, read(config.get("modules"), folder / MODULES))
    except OSError:
        return None


@cache
def _code(name: str, text: str) -> str:
    """The text by which a file is compared.

    In a file that has a built-in variant's name, comments are ignored, since a release may reword them.
    """
    if (builtin_folder() / Path(name).name).is_file():
        with suppress(SyntaxError, ValueError):
            return ast.dump(_WithoutDocstrings().visit(ast.parse(text)))
    return text


class _WithoutDocstrings(ast.NodeTransformer):
    """Removes the docstrings from a syntax tree."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        """Remove `pass` too, since a body that is only a docstring means the same."""
