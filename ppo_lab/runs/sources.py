"""A run's copies of its variant's code, and whether two versions of it are the same. Imports neither torch nor SB3."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ppo_lab.variant.loading import VariantSource, builtin_folder


class VariantCode(NamedTuple):
    """The text of a variant's files, by the names that their copies have in a run folder."""

    variants: dict[str, str]
    imports: dict[str, str] | None
    """The user's modules that the variants import. None for a run that did not record them."""

    def variants_code(self) -> list[str]:
        return [_code(name, text) for name, text in self.variants.items()]

    def imports_code(self) -> list[str]:
        return [f"{name}\n{_code(name, text)}" for name, text in sorted((self.imports or {}).items())]

    def changed_files(self, now: VariantCode) -> list[str]:
        """The names of the files that differ in `now`, or that only one of the two has."""
        if self.variants_code() != now.variants_code():
            return list(self.variants)
        changed = set() if self.imports is None else set(self.imports_code()) ^ set(now.imports_code())
        return sorted({code.partition("\n")[0] for code in changed})


def sources_of(variants: Sequence[VariantSource]) -> VariantCode:
    names = [f"{found.name}.py" for found in variants]
    names = [name if name not in names[:index] else f"{index}_{name}" for index, name in enumerate(names)]
    imports = {module.file_name: module.source for found in variants for module in found.imports}
    return VariantCode({name: found.source for name, found in zip(names, variants, strict=True)}, imports)


def stored_sources(folder: Path, config: Mapping[str, Any]) -> VariantCode | None:
    """Read a run's copies. None if one is missing."""

    def read(names: list[str]) -> dict[str, str]:
        return {name: (folder / name).read_text(encoding="utf-8", errors="replace") for name in names}

    try:
        imports = config.get("variant_imports")
        return VariantCode(read(config["variant_sources"]), None if imports is None else read(imports))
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
