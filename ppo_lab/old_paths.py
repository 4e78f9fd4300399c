"""Keeps the module paths of earlier releases importable.

Users' scripts name some of them, such as `ppo_lab.core.errors`. Pickles name the modules of the public classes, and an
installed `ppo-lab` script names `ppo_lab.lab.cli`. New code should not import them.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NEW_PATHS = {
    "ppo_lab.core": "ppo_lab",
    "ppo_lab.core.batch": "ppo_lab.variant.batch",
    "ppo_lab.core.errors": "ppo_lab.errors",
    "ppo_lab.core.phase": "ppo_lab.variant.phase",
    "ppo_lab.core.samples": "ppo_lab.variant.rollout",
    "ppo_lab.core.variant": "ppo_lab.variant.variant",
    "ppo_lab.envs.pool": "ppo_lab.errors",
    "ppo_lab.lab": "ppo_lab.cli",
    "ppo_lab.lab.cli": "ppo_lab.cli.main",
}


class _OldPathImporter(MetaPathFinder, Loader):
    """An import hook that answers an old path with a module that forwards to the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        new = import_module(_NEW_PATHS[module.__name__])
        vars(module).update({name: value for name, value in vars(new).items() if not name.startswith("_")})


def install() -> None:
    # It goes first, since a checkout may still have folders of these names that hold only cached bytecode.
    sys.meta_path.insert(0, _OldPathImporter())
