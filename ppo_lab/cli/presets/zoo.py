"""Converts a preset's entry, in RL Zoo's format, to values of flags."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ppo_lab.cli.documents import Table, read_document, to_builtin_containers
from ppo_lab.cli.file_values import check_value
from ppo_lab.errors import UsageError, unknown
from ppo_lab.settings import schema
from ppo_lab.settings.readers import name_and_keywords
from ppo_lab.settings.schema import Setting

BUILT_IN = {path.stem: path for path in Path(__file__).parent.glob("*.yml")}
_ZOO_NAMES = {"n_timesteps": "total_timesteps", "env_wrapper": "wrappers"}
# RL Zoo trains these policies with `RecurrentPPO`, so its entries for them count on that class's defaults.
_RECURRENT_POLICIES = ("MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy")
_RECURRENT_DEFAULTS = {"n_steps": 128, "batch_size": 128}
# A preset may not choose the variant, the seed or an output folder.
_NOT_ALLOWED = ("variant", "tensorboard_log", "seed")
ALLOWED = {
    flag.name
    for flag in (*schema.ENVIRONMENT, *schema.LAB, *schema.SB3, *schema.NETWORKS)
    if flag.name not in _NOT_ALLOWED
} | {"total_timesteps", "callback"}


def has_tuned(env: str) -> bool:
    return _entry_name(read_document(BUILT_IN["tuned"]), env) is not None


def preset_values(
    preset: str, env: str, options: Mapping[str, Setting], foreign: Collection[str] = ()
) -> tuple[str, dict[str, Any]]:
    """The name of this environment's entry, and its values, checked, in the form that a setting's reader takes."""
    if preset not in BUILT_IN and not Path(preset).exists():
        raise unknown("preset", preset, [*BUILT_IN, *map(str, Path(preset).parent.glob("*.y*ml"))])
    path = BUILT_IN.get(preset, Path(preset))
    document = read_document(path)
    if not isinstance(document, Table) or not document:
        raise UsageError(f"The preset {path} must map environment ids to their settings.")
    if others := _other_versions(document, env):
        raise UsageError(
            f"The preset {preset} has no entry for {env}, and one for {' and '.join(others)}. To use that, copy it "
            f"under the name {env}."
        )
    if (name := _entry_name(document, env)) is None:
        if any(key in {*ALLOWED, "n_timesteps"} and not isinstance(value, Table) for key, value in document.items()):
            raise UsageError(f"The settings in {path} must stand, indented, under '{env}:' or 'default:'.")
        raise unknown(f"entry in the preset {preset}:", env, map(str, document))
    entry = document[name]
    if not isinstance(entry, Table):
        raise UsageError(f"{path}, line {document.lines[name]}: the entry {name} must hold settings, indented.")
    known = {key: schema.SETTINGS[key] for key in ALLOWED} | {
        k: v for k, v in options.items() if k not in schema.SETTINGS
    }
    found: dict[str, Any] = {}
    for key, value in entry.items():
        try:
            setting = _ZOO_NAMES.get(key, key)
            if setting in schema.SETTINGS and setting not in known:
                raise UsageError(f"{key} is given by the flag {schema.SETTINGS[setting].flag}, not by a preset.")
            if key in ("vec_env_wrapper", "monitor_kwargs"):
                raise UsageError(f"RL Zoo's {key} is not supported. Use normalize, frame_stack or env_wrapper.")
            if setting not in known and (setting in foreign or preset in BUILT_IN):  # another variant's option
                continue
            if setting not in known:
                error = unknown("key", key, [*known, *_ZOO_NAMES])
                raise UsageError(f"{error} If it is a variant's option, name that --variant.")
            if setting in found:
                raise UsageError(f"{key} repeats the setting {setting}.")
            found[setting] = to_builtin_containers(value)
            check_value(known[setting], key, found[setting])
        except UsageError as error:
            raise UsageError(f"{path}, line {entry.lines[key]}: {error}") from None
    return name, _with_atari_switch(implied_by(found) | found)


def implied_by(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The values that an entry has without naming them."""
    return _RECURRENT_DEFAULTS if entry.get("policy") in _RECURRENT_POLICIES else {}


def _other_versions(document: Mapping[Any, Any], env: str) -> list[str]:
    """The entries for other versions of this task, if it has none of its own."""
    names = env, env.rpartition(":")[2]
    tasks = {key: re.sub(r"-v\d+$", "", key.rpartition(":")[2]) for key in (env, *map(str, document))}
    return [] if any(name in document for name in names) else [x for x in tasks if x != env and tasks[x] == tasks[env]]


def _entry_name(document: Mapping[Any, Any], env: str) -> str | None:
    name = env.rpartition(":")[2]
    if found := next((key for key in (env, name) if key in document), None):
        return found
    family = _family(env) if {"atari", "mujoco"} & document.keys() else None
    return next((key for key in (family, "default") if key and key in document), None)


def _family(env: str) -> str | None:
    """The name of the entry that all Atari games share, or all of Gymnasium's MuJoCo tasks."""
    from ppo_lab.envs.registry import find_spec, is_atari

    try:
        spec = find_spec(env)
    except UsageError:  # a server or a cluster may have games that this machine lacks
        return "atari" if re.search(r"(^|:)ALE/|(NoFrameskip|Deterministic)-v\d$", env) else None
    return (
        "atari" if is_atari(spec) else "mujoco" if str(spec.entry_point).startswith("gymnasium.envs.mujoco") else None
    )


def _with_atari_switch(found: dict[str, Any]) -> dict[str, Any]:
    """Replace SB3's `AtariWrapper` with `--atari`, which applies the same wrapper and evaluates on raw rewards."""
    wrappers = schema.SETTINGS["wrappers"].read(found.get("wrappers", []))
    if not wrappers:
        return found
    name, keywords = name_and_keywords(wrappers[0])
    if name.replace(":", ".") != "stable_baselines3.common.atari_wrappers.AtariWrapper":
        return found
    return found | {"atari": keywords or True, "wrappers": wrappers[1:]}
