"""How a run was started, and with which packages. This is for the reader, and separates no arms."""

import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from platform import python_version
from typing import Any

import ppo_lab
from ppo_lab.users_code import is_own_file

_PACKAGES = ("stable_baselines3", "sb3_contrib", "torch", "gymnasium", "numpy", "numba", "scipy")
# The simulators behind Gymnasium's own environments.
_SIMULATORS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "Box2D"}
_SECRET = r"--?[\w-]*(token|password|passwd|secret|api[-_]?key)[\w-]*"


def provenance(command_line: Sequence[str] | None = None) -> dict[str, Any]:
    """The command line, by default this process's, and the working directory's git commit."""
    words = list(sys.argv if command_line is None else command_line)
    for index, word in enumerate(words):
        if re.fullmatch(f"{_SECRET}=.*", word, re.IGNORECASE | re.DOTALL):
            words[index] = f"{word.partition('=')[0]}=***"
        elif index and re.fullmatch(_SECRET, words[index - 1], re.IGNORECASE) and not word.startswith("--"):
            words[index] = "***"
    return {"command_line": words, "git": _git()}


def versions(modules: Collection[str] = ()) -> dict[str, str]:
    """Those of the main packages, and of the packages that provide these modules."""
    found = {"ppo_lab": ppo_lab.__version__, "python": python_version()}
    simulators = [name for prefix, name in _SIMULATORS.items() if any(each.startswith(prefix) for each in modules)]
    others = {each.partition(".")[0] for each in modules if each in sys.modules} - {"ppo_lab", "__main__"}
    for name in (*_PACKAGES, *simulators, *sorted(others - sys.stdlib_module_names)):
        if version := _version(name):
            found[name] = version
    return found


@cache
def _version(package: str) -> str | None:
    """One that is imported is asked directly, which is quicker than its metadata."""
    module = sys.modules.get(package)
    if isinstance(version := getattr(module, "__version__", None), str):
        return str(version)
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    is_installed = not is_own_file(getattr(module, "__file__", None) or "")
    return (
        next(map(metadata.version, metadata.packages_distributions().get(package, ())), None) if is_installed else None
    )


def _git() -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10, text=True, errors="replace").stdout
        if commit := re.search(r"^# branch.oid ([0-9a-f]+)$", lines, re.MULTILINE):
            return {"commit": commit[1], "has_changes": any(line[:1] != "#" for line in lines.splitlines())}
    return None
