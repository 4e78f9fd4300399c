"""Runs a stored run's copies of the user's modules, where those have been edited or are gone."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

from ppo_lab.errors import UsageError
from ppo_lab.runs.sources import module_name, stored_sources
from ppo_lab.utils.user_modules import current_file, is_in_effect

log = logging.getLogger("ppo_lab")


def add_run_directory_to_path(config: Mapping[str, Any]) -> None:
    """Make the user's modules importable: `module:name` was looked up where the run was started."""
    for folder in (os.getcwd(), config["directory"]):
        if os.path.isdir(folder) and folder not in sys.path:
            sys.path.append(folder)


@contextmanager
def code_as_trained(folder: Path, config: Mapping[str, Any], with_imports: bool = True) -> Iterator[set[str]]:
    """A context in which the run's modules, and its variant's imports, have the text that it trained with.

    Yields the names of those whose own files have another.
    """
    if (code := stored_sources(folder, config)) is None and config.get("modules"):
        raise UsageError(f"{folder} has lost a copy of the code that it trained with.")
    files = {} if code is None else (code.modules or {}) | ((code.imports or {}) if with_imports else {})
    edited = {module_name(name) for name, text in files.items() if not is_in_effect(module_name(name), text)}
    if not edited:
        yield edited
        return
    log.warning("Using the run's copy of %s, which has changed or moved since.", ", ".join(sorted(edited)))
    root, packages = _laid_out(files), {module_name(name).partition(".")[0] for name in files}
    hidden = _take_modules(packages)
    sys.path.insert(0, root)
    invalidate_caches()
    try:
        yield edited
    finally:
        sys.path.remove(root)
        _take_modules(packages)
        sys.modules.update(hidden)


def _laid_out(files: Mapping[str, str]) -> str:
    """A new folder with these files. Beside each are links to its original's neighbours, which may be its data."""
    root = Path(tempfile.mkdtemp(prefix="ppo-lab-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    for name in files:
        original, place = current_file(module_name(name)), (root / name).parent
        for path in () if original is None else original.parent.iterdir():
            with suppress(OSError):  # the name is taken, or the system has no links
                hides_module = place == root and (path.suffix == ".py" or (path / "__init__.py").exists())
                if not hides_module and path.name != "__pycache__":
                    (place / path.name).symlink_to(path)
    return str(root)


def _take_modules(packages: set[str]) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
