"""Turns the flags of `train` into a `RunSpec`: the settings of one run, and the folder that it goes to."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from ppo_lab.cli.file_values import as_flag_text
from ppo_lab.errors import UsageError, explained
from ppo_lab.runs.config import digest, is_unused, read_config
from ppo_lab.runs.names import full_name
from ppo_lab.runs.record import Record, Stack
from ppo_lab.runs.sources import RunCode, sources_of
from ppo_lab.settings.schema import POLICY_KEYWORDS, REMOTE, RUN_OPTIONS, SETTINGS, Setting, check_flags
from ppo_lab.utils.fingerprints import Fingerprints
from ppo_lab.utils.imports import include_working_directory
from ppo_lab.utils.user_modules import forget_outdated, modules_named_in
from ppo_lab.variant.earlier import is_retired
from ppo_lab.variant.loading import VariantSpec, find_variants

# These flags may differ between the runs of one arm, so they are in neither a run's default name nor its hash.
NOT_IN_RUN_NAME = {"seed", "env_seed", "name", "runs_dir", "progress", "threads", "verbose", "tensorboard_log"}
NOT_IN_RUN_NAME |= {setting.name for setting in (*RUN_OPTIONS, *REMOTE)}
# The flags of the first release. Their values are always hashed, and a later flag's only where it is not the default.
# So adding a flag changes no stored hash. Never add to this list.
_ALWAYS_HASHED = (
    *("env", "total_timesteps", "callback", "n_envs", "backend", "n_workers", "env_kwargs", "wrappers", "atari"),
    *("frame_stack", "normalize", "net_arch", "activation", "init", "extractor", "extractor_kwargs", "variant_kwargs"),
    *("engine", "batch_values", "max_mult", "tail", "micro_batch_size", "precision", "policy", "learning_rate"),
    *("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "clip_range", "clip_range_vf", "normalize_advantage"),
    *("ent_coef", "vf_coef", "max_grad_norm", "use_sde", "sde_sample_freq", "rollout_buffer_class"),
    *("rollout_buffer_kwargs", "target_kl", "policy_kwargs", "device"),
)
_NAME_NO_MODULE = {*NOT_IN_RUN_NAME, "preset", "variant", "init_from"}
_LONGEST_NAME = 200


@dataclass(frozen=True)
class RunSpec:
    """One run that the command line has asked for. `train` has one, and a sweep has one for each arm."""

    settings: dict[str, Any]
    """A value for every flag. The variant's options are in `variant_kwargs`."""
    name: str
    given: dict[str, Any]
    """The text of the flags and of the preset's entry, from which another process can make the same spec."""

    picked_seed: bool = False
    """Whether we chose the seed, and not the user."""
    entry: str | None = None
    """The name of the preset's entry that it uses."""
    provenance: dict[str, Any] | None = None
    """That of the command which asked for it."""
    from_variant: tuple[str, ...] = ()
    """The settings whose values are the variant's defaults."""
    options: dict[str, Setting] = field(default_factory=dict)
    """The variant's."""
    title: str = ""
    words: tuple[str, ...] = ()
    """The parts of its default name: the variant, and each flag that was changed."""

    @cached_property
    def sources(self) -> RunCode:
        """The variant's code, and the user's modules that the flags name."""
        from ppo_lab.runs.describe import to_json

        include_working_directory()
        values = [value for name, value in self.settings.items() if name not in _NAME_NO_MODULE]
        forget_outdated(named := set(modules_named_in(to_json(values))))
        return sources_of(find_variants(self.settings["variant"]), named)

    @property
    def preset_note(self) -> str | None:
        return self.entry and f"Using the entry {self.entry} of the preset {self.settings['preset']}."

    @cached_property
    def request_hash(self) -> str:
        """A hash that is the same for two commands that ask for the same arm, in this release or a later one."""
        return self._request_hash_with(self.sources)

    @property
    def arm_folder(self) -> Path:
        return Path(self.settings["runs_dir"], safe_name(self.settings["env"]), self.name)

    @property
    def folder(self) -> Path:
        return self.arm_folder / f"seed-{self.settings['seed']}"

    def pick(self, flags: Iterable[Setting]) -> dict[str, Any]:
        """The values of these settings, by name."""
        return {flag.name: self.settings[flag.name] for flag in flags}

    def with_free_seed(self) -> RunSpec:
        """A copy with the lowest seed that has no folder yet, so that repeating a command adds a seed to its arm."""
        seed = next(seed for seed in count() if not os.path.lexists(self.arm_folder / f"seed-{seed}"))
        return replace(self, settings=self.settings | {"seed": seed}, picked_seed=True)

    def env_seed(self, n_envs: int) -> int:
        """The seed of the first environment. `n_envs` counts those of all ranks, which get the following seeds.

        SB3 uses the run's seed, so runs with seeds 0 and 1 share all environments but one. If we picked the run's seed,
        each run gets a range of its own instead.
        """
        if self.settings["env_seed"] is not None:
            return self.settings["env_seed"]
        return self.settings["seed"] * n_envs if self.picked_seed else self.settings["seed"]

    def is_finished_in(self, folder: Path) -> bool:
        """Whether the folder holds this run, and the run has ended. Raises if the folder holds a different run."""
        if is_unused(folder):
            return False
        record = Record.read(folder, config := read_config(folder))
        stored, copies = config["settings"], record.code or self.sources
        asked = self._before_variant_changed(copies)
        if (
            copies.changed_files(asked.sources)
            or any(change["what"] != "total_timesteps" for change in config.get("changes", ()))
            # The stored hash is of the run's own copies, in which a built-in variant may have other comments.
            or config["command"].get("request") not in (self.request_hash, asked._request_hash_with(copies))
            or self.settings["env_seed"] not in (None, stored.get("env_seed", stored["seed"]))
        ):
            raise UsageError("It holds a run with other settings or another source. Move it, or pass --name.")
        if record.with_own_xml():
            record.require_same_physics(self._env_stack)
        return config["status"] in ("finished", "stopped")

    @cached_property
    def _env_stack(self) -> Stack:
        """The description of one environment, made as this spec would make it now."""
        from ppo_lab.envs.config import describe_stack
        from ppo_lab.envs.make import make_env

        with explained(f"the environment {self.settings['env']}"):
            env = make_env(self.settings["env"], **{name: self.settings[name] for name in ("env_kwargs", "wrappers")})
        with closing(env):
            return describe_stack(env, Fingerprints())

    def _before_variant_changed(self, copies: RunCode) -> RunSpec:
        """This request as it was meant when a run was made, if a release has changed its built-in variant since."""
        retired = {name: text for name, text in copies.variants.items() if is_retired(text)}
        ours = {f"{found.name}.py" for found in find_variants(self.settings["variant"]) if found.is_built_in}
        if not retired or not ours.issuperset(retired):
            return self
        warnings.warn(
            f"{self.arm_folder} has runs of an earlier version of its variant. For new ones, pass --name.", stacklevel=1
        )
        earlier = replace(self, settings=self.settings | {name: SETTINGS[name].default for name in self.from_variant})
        vars(earlier)["sources"] = self.sources._replace(variants=self.sources.variants | retired)
        return earlier

    def _request_hash_with(self, sources: RunCode) -> str:
        from ppo_lab.runs.describe import to_json

        args = {name: value for name, value in self.settings.items() if name not in {*NOT_IN_RUN_NAME, "preset"}}
        hashed = {
            name: value for name, value in args.items() if name in _ALWAYS_HASHED or value != SETTINGS[name].default
        }
        if "init_from" in hashed:
            from ppo_lab.cli.stored import model_file_of

            with model_file_of(Path(hashed["init_from"])).open("rb") as file:
                hashed["init_from"] = hashlib.file_digest(file, "sha256").hexdigest()
        return digest(to_json(hashed), list(sources.variants.values()))


def make_run_spec(
    given: Mapping[str, Any], variant: VariantSpec, options: Mapping[str, Setting], other_options: Collection[str] = ()
) -> RunSpec:
    """Make a spec from the text of the `given` flags, the preset that they name, the variant, and the defaults.

    `options` are the variant's. `other_options` are those of a sweep's other variants, which a preset may set.
    """
    from ppo_lab.variant.combined import setting_defaults_of

    flags = dict(options) | SETTINGS
    if "env" not in given:
        raise UsageError("--env is missing. Name an environment, as in --env CartPole-v1.")
    given, preset, entry = dict(given), dict[str, Any](), None
    if (chosen := SETTINGS["preset"].read(given.get("preset"))) is not None:
        from ppo_lab.cli.presets.zoo import preset_values

        entry, preset = preset_values(chosen, given["env"], options, other_options)
        flagged = SETTINGS["policy_kwargs"].read(given.get("policy_kwargs")) or {}
        preset = {name: value for name, value in preset.items() if POLICY_KEYWORDS.get(name) not in flagged}
    unflagged, read = ({name: flags[name].read(value) for name, value in each.items()} for each in (preset, given))
    own: dict[str, Any] = {}
    for each in (unflagged, read):
        own |= (each.get("variant_kwargs") or {}) | {
            name: value for name, value in each.items() if name not in SETTINGS
        }
    defaults = {name: value for name, value in setting_defaults_of(variant, own).items() if name not in unflagged}
    unflagged |= defaults
    settings = {name: flag.default for name, flag in SETTINGS.items()} | unflagged | read
    settings = {name: settings[name] for name in SETTINGS} | {"variant": variant, "variant_kwargs": own or None}
    check_flags(settings)
    changed = [key for key in sorted(read) if repr(read[key]) != repr(unflagged.get(key)) or key not in unflagged]
    changed = [key for key in changed if key in unflagged or read[key] != flags[key].default]
    shown = given | ({"preset": Path(chosen).stem} if chosen else {})
    words = [
        _word(key, read[key], shown[key], flags[key].many)
        for key in changed
        if key not in {*NOT_IN_RUN_NAME, "env", "variant"}
    ]
    words.sort(key=lambda word: not word.startswith("preset="))
    title = "+".join(found.name for found in find_variants(variant))
    if (name := settings["name"]) is None:
        name = safe_name(",".join([title, *words]))
    elif not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode(errors="replace")) > 255:
        raise UsageError(f"--name must be the name of one folder, not {name!r}.")
    texts = {key: value for key, value in (preset | given).items() if key != "preset"}
    if flagged := read.get("variant_kwargs"):  # it adds to the preset's options, and wins over them
        texts = (unflagged.get("variant_kwargs") or {}) | texts
        texts = {key: text for key, text in texts.items() if key in given or key not in flagged}
    from_variant = tuple(defaults.keys() - read.keys())
    spec = RunSpec(settings, name, texts, False, entry, None, from_variant, dict(options), title, tuple(words))
    return _with_stored_backend(spec) if "backend" not in given and preset.get("backend") == "workers" else spec


def _with_stored_backend(spec: RunSpec) -> RunSpec:
    """An arm that began on `sync`, before its preset named `workers`, stays one arm. The transitions are the same."""
    folders = (each for each in spec.arm_folder.parent.glob("*/") if spec.name in (each.name, full_name(each)))
    for file in (file for folder in folders for file in folder.glob("seed-*/config.json")):
        with suppress(UsageError, OSError):
            if read_config(file.parent)["settings"].get("backend") == "sync":
                return replace(
                    spec, settings=spec.settings | {"backend": "sync"}, given=spec.given | {"backend": "sync"}
                )
    return spec


def _word(name: str, value: Any, text: Any, is_many: bool) -> str:
    """One changed flag as it appears in a run's default name, such as "max_mult=2"."""
    if isinstance(value, bool):
        return name if value else f"no_{name}"
    if isinstance(value, (int, float)):
        return f"{name}={value:.12g}"
    full = "+".join(map(as_flag_text, text)) or "none" if is_many and isinstance(text, list) else as_flag_text(text)
    short = re.sub(r"[^\w.+=-]+", "-", re.sub(r"dict\(|[\s'\"]", "", full)).strip("-")
    nested = isinstance(value, (dict, list)) and full.count("[") + full.count("{") + full.count("(") > 2
    return f"{name}={short}" + (f"-{_digest(full)}" if nested else "")  # brackets that were dropped may matter


def safe_name(name: str) -> str:
    """Make a name into a single path component that is short enough for any file system."""
    name = re.sub(r"[^\w.+=,-]", "-", name).strip(".") or "-"
    start = name.encode()[: _LONGEST_NAME - 7].decode(errors="ignore")
    return name if len(name.encode()) <= _LONGEST_NAME else f"{start}-{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
