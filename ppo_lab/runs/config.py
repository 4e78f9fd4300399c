"""Reads and writes a run's config.json, and tells whether a folder is free for a run. Imports neither torch nor SB3."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo_lab.errors import UsageError
from ppo_lab.runs.files import atomic_write, require_format

FORMAT = 1
MAX_BYTES, MAX_DEPTH = 2**20, 32
LOCK, STARTING = ".lock", ".starting"
# An arm is the runs that differ only in their seeds. These settings are ignored when runs are grouped into arms. The
# variant's name is among them, since its source counts instead.
IGNORED_IN_ARM = ("seed", "env_seed", "variant", "verbose", "tensorboard_log", "stats_window_size", "remote")
_NONE = type(None)
_FIELDS: dict[str, Any] = {
    "arm": str,
    "settings": dict,
    "variant_sources": list,
    "variant_origins": list,
    "status": str,
    "error": (str, _NONE),
    "timesteps": int,
    "gradient_steps": int,
    "seconds": (int, float),
    "environment": (str, _NONE),
    "class": str,
    "directory": str,
    "recording": dict,
    "command": dict,
    "evaluation": dict,
}

Folder = str | os.PathLike[str]


class FolderTaken(UsageError):
    """The folder already holds a run."""

    def __str__(self) -> str:
        return f"{self.args[0]} already exists, and a run never overwrites another. `ppo-lab resume` carries it on."


class FolderInUse(UsageError):
    """Another process has locked the folder."""

    def __str__(self) -> str:
        return f"{self.args[0]} is in use by another process."


def is_unused(path: Folder) -> bool:
    """Whether a folder is absent, empty, or was left by a process that died before it wrote config.json."""
    if not os.path.isdir(path):
        return not os.path.exists(path)
    names = set(os.listdir(path))
    return names <= {LOCK} or (STARTING in names and "config.json" not in names)


def require_unused(path: Folder) -> None:
    if not is_unused(path):
        raise FolderTaken(path)


def read_config(folder: Folder) -> dict[str, Any]:
    """Read and validate a run's config.json."""
    path = Path(folder, "config.json")
    if not path.is_file():
        inside = next(Path(folder).glob("seed-*/config.json"), None)
        advice = f" Did you mean {inside.parent}?" if inside else ""
        raise UsageError(f"{folder} is not a run folder: it has no config.json.{advice}")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    require_format(config.get("format") if isinstance(config, dict) else None, FORMAT, str(path))
    if _is_too_deep(config):
        raise UsageError(f"{path} nests deeper than the limit of {MAX_DEPTH}.")
    if (field := _invalid_field(config)) is not None:
        raise UsageError(f"{path} is damaged: the field {field!r} is missing or unfit.")
    return config


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    with atomic_write(folder / "config.json") as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")


def digest(settings: Mapping[str, Any], sources: Sequence[str]) -> str:
    """The hash that identifies an arm: of the variant's code, and of the settings that affect training."""
    kept = {name: value for name, value in settings.items() if name not in IGNORED_IN_ARM}
    return hashlib.sha256(json.dumps([kept, sources], sort_keys=True).encode()).hexdigest()[:16]


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each key of a `_kwargs` setting into a setting of its own, such as `policy_kwargs.net_arch`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if name.endswith("_kwargs") and isinstance(value, (dict, _NONE)):
            prefix = "" if name == "variant_kwargs" else f"{name}."
            flat |= {
                f"{name}.{key}" if prefix + key in settings else prefix + key: v for key, v in (value or {}).items()
            }
        else:
            flat[name] = value
    return flat


def is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (type(value) is float and math.isfinite(value))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        held = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in held for item in items if isinstance(item, (dict, list))]):
            return False
    return True


def _are_module_files(names: Any) -> bool:
    pattern = r"([^/\\\0.:]+/)*[^/\\\0.:]+\.py"
    return isinstance(names, list) and all(isinstance(name, str) and re.fullmatch(pattern, name) for name in names)


def _has(table: Any, /, **kinds: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(table.get(name, ...), kind) for name, kind in kinds.items())


def _is_stack(stack: Any) -> bool:
    if not _has(stack, bases=list, wrappers=list) or not all(isinstance(each, list) for each in stack["wrappers"]):
        return False
    entries = [*stack["bases"], *(entry for each in stack["wrappers"] for entry in each)]
    has_ids = all(_has(base, id=(str, _NONE)) for base in stack["bases"])
    return has_ids and all(_has(entry, name=str, settings=dict) for entry in entries)


def _invalid_field(config: dict[str, Any]) -> str | None:
    for name, kind in _FIELDS.items():
        if name not in config or not isinstance(config[name], kind):
            return name
    settings, sources, origins = config["settings"], config["variant_sources"], config["variant_origins"]
    callbacks = config["command"].get("callback", [])
    valid = {
        name: is_number(value) and value >= 0
        for name, value in (
            *((name, config[name]) for name in ("timesteps", "gradient_steps", "seconds")),
            *((name, settings.get(name)) for name in ("total_timesteps", "n_envs")),
        )
    } | {
        "seed": type(settings.get("seed", "")) in (int, _NONE),
        "variant_sources": sources and all(isinstance(n, str) and re.fullmatch(r"[^/\\\0]+\.py", n) for n in sources),
        "env_seed": type(settings.get("env_seed")) in (int, _NONE),
        "variant_imports": _are_module_files(config.get("variant_imports", [])),
        "modules": _are_module_files(config.get("modules", [])),
        "env_stack": "env_stack" not in config
        or (_is_stack(config["env_stack"]) and type(config.get("objects")) is dict),
        "started_from": (start := config.get("started_from")) is None or _has(start, weights=str, **{"from": str}),
        "changes": type(changes := config.get("changes", [])) is list
        and all(_has(x, step=int, what=str) for x in changes),
        "variant_origins": len(origins) == len(sources) and all(isinstance(each, (str, _NONE)) for each in origins),
        "command": isinstance(callbacks, list),
        "best": isinstance(best := config.get("best", {"return": 0}), dict) and is_number(best.get("return")),
    }
    return next((name for name, holds in valid.items() if not holds), None)
