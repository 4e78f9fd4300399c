"""Carrying a run on from its last checkpoint."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from ppo_lab.core.catalog import VariantSpec, find_variants, variant_files
from ppo_lab.core.errors import UsageError, explained
from ppo_lab.core.ranks import ranks
from ppo_lab.core.settings import check_settings
from ppo_lab.envs.recipe import build, describe_env, saved_recipe, with_servers
from ppo_lab.model.collecting import Collecting
from ppo_lab.model.moment import return_to
from ppo_lab.model.recording import Keeping, whole_steps
from ppo_lab.storage.checkpoints import newest_sound, read_checkpoint
from ppo_lab.storage.config import Folder, read_config
from ppo_lab.storage.describe import plain
from ppo_lab.storage.run_folder import RunFolder
from ppo_lab.storage.sources import sources_of, stored_sources

Self = TypeVar("Self", bound="Resuming")


class Resuming(Collecting):
    @classmethod
    def resume(
        cls: type[Self],
        run_dir: Folder,
        env: GymEnv | None = None,
        *,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        variant: VariantSpec | None = None,
        allow_changed_variant: bool = False,
        device: torch.device | str | None = None,
        eval_env: GymEnv | None = None,
    ) -> Self:
        """Train a run on from its last checkpoint, and return the model.

        :param env: a fresh one like the run's; needed unless that came from an id, or `make_env` with plain values
        :param total_timesteps: a new total, which may extend a finished run
        :param callback: needed if the run had any; `[]` goes on without
        :param variant: needed if it was a class in a notebook or in the training script
        :param allow_changed_variant: go on though the variant's source has changed
        :param device: by default the run's, if this machine has it
        """
        with cls._reopened(run_dir, env, total_timesteps, variant, allow_changed_variant, device) as model:
            return model._carry_on(callback, eval_env)

    @classmethod
    @contextmanager
    def _reopened(
        cls: type[Self],
        run_dir: Folder,
        env: GymEnv | None,
        total: int | None,
        variant: VariantSpec | None,
        allow_changed: bool,
        device: torch.device | str | None,
        remote: Mapping[str, Any] | None = None,
    ) -> Iterator[Self]:
        """The model at the checkpoint, with the folder locked and not yet changed. `remote` says where servers are."""
        read_config(run_dir)
        run, group = RunFolder(run_dir), ranks()
        with ExitStack() as stack:
            if group.rank == 0:
                stack.enter_context(run.held())
            config = run.config = read_config(run_dir)
            _require_same_training(config, plain(cls), group.size)
            reach_users_modules(config)
            variant = _variant_for(run.path, config, variant, allow_changed)
            path, moment = newest_sound(run.path) if group.rank == 0 else (None, None)
            path = run.path / "checkpoints" / group.gather(path and path.name)[0]  # type: ignore[operator]
            moment = moment or read_checkpoint(path)
            with explained(f"the run again from {path}"), ExitStack() as on_failure:
                if total is not None:
                    total = whole_steps(total) if isinstance(total, float) else total
                    check_settings({"total_timesteps": total})
                    if total < moment["timesteps"] and total != config["settings"]["total_timesteps"]:
                        raise UsageError(
                            f"The run has {moment['timesteps']:,} steps already. total_timesteps is the new total."
                        )
                    config["settings"]["total_timesteps"] = total
                if env is None:
                    recipe = with_servers(saved_recipe(config, "Pass env= to PPO.resume."), remote or {})
                    env = on_failure.enter_context(closing(build(recipe)))
                model = cls.load(path, env, device or _device_for(config["settings"].get("device")), variant=variant)
                described = plain(describe_env(model.env))  # type: ignore[arg-type]
                _require_same_env(config["settings"], described)
                if "remote" in described:
                    config["settings"]["remote"] = described["remote"]
                model._check_ready()
                if (env_seed := config["settings"].get("env_seed")) is not None:  # for a run that is still at step 0
                    model._seed_environments(env_seed)
                return_to(model, moment)
                model._keeping, model._last_run, model._moment = Keeping(**config["recording"]), run, moment
                model._recorded_env = weakref.ref(model.env)
                on_failure.pop_all()
            yield model

    def _carry_on(self: Self, callback: MaybeCallback, eval_env: GymEnv | None = None) -> Self:
        run = self._last_run
        assert run is not None
        if callback is None and (had := run.config["settings"].get("callback")):
            raise UsageError(f"The run had the callbacks {had}. Pass them again, or an empty list to go on without.")
        total = run.config["settings"]["total_timesteps"]
        if ranks().rank == 0:
            run.keep_later_model(self.num_timesteps)
            run.rewind(self._moment["logs"], self.num_timesteps)
            run.keep_sources(self._recipe.found)
            run.config["settings"] |= {"variant": self._recipe.name, "variant_kwargs": self._resolved_options()}
            run.note(status="running")
        learn: Any = self.learn
        keeping = asdict(self._keeping)
        learn(
            total - self.num_timesteps,
            callback,
            reset_num_timesteps=False,
            run_dir=run.path,
            eval_env=eval_env,
            **keeping,
        )
        return self


def reach_users_modules(config: dict[str, Any]) -> None:
    """`module:name` was looked up in the folder that the run was started from."""
    if os.path.isdir(config["directory"]) and config["directory"] not in sys.path:
        sys.path += [os.getcwd(), config["directory"]]


def variant_as_trained(folder: Path, config: dict[str, Any]) -> VariantSpec | None:
    """The run's variant with the code that it trained with. None if neither its files nor the run's copies load."""
    if None not in config["variant_origins"]:
        with suppress(UsageError):
            return _variant_for(folder, config, None, allow_changed=False)
        with suppress(UsageError):
            find_variants(copies := "+".join(str(folder / name) for name in config["variant_sources"]))
            return copies
    return None


def _variant_for(folder: Path, config: dict[str, Any], given: VariantSpec | None, allow_changed: bool) -> VariantSpec:
    """The variant's own files where they still are, and otherwise the run's copies."""
    if given is None:
        if None in config["variant_origins"]:
            raise UsageError("The run's variant was a class with no file of its own. Pass variant= to PPO.resume.")
        parts = []
        for origin, copy in zip(config["variant_origins"], config["variant_sources"], strict=True):
            beside_run = os.path.join(config["directory"], "variants", f"{origin}.py")
            named = variant_files().get(origin)
            by_name = named is not None and (not os.path.isfile(beside_run) or named.samefile(beside_run))
            parts.append(origin if by_name else next(filter(os.path.isfile, [origin, beside_run]), str(folder / copy)))
        given = "+".join(parts)
    copies = stored_sources(folder, config)
    changed = config["variant_sources"] if copies is None else copies.changed_files(sources_of(find_variants(given)))
    if changed and not allow_changed:
        raise UsageError(
            f"The variant's source differs from the run's copy, {', '.join(str(folder / name) for name in changed)}. "
            "To go on with the new one, pass --allow-changed-variant (allow_changed_variant=True)."
        )
    return given


def _require_same_training(config: dict[str, Any], kind: str, size: int) -> None:
    if kind == "ppo_lab.algorithm:PPO" != config["class"]:
        raise UsageError(f"The run was trained by the subclass {config['class']}. Call its own resume.")
    if (had := config["settings"].get("ranks", 1)) != size:
        raise UsageError(f"The run had {had} ranks, not {size}. Resume it under torchrun with as many.")


def _require_same_env(saved: dict[str, Any], now: dict[str, Any]) -> None:
    def telling(described: dict[str, Any]) -> tuple[Any, ...]:
        return described["n_envs"], [
            name for name in described["vec_wrappers"] if name not in ("VecMonitor", "VecCheckNan")
        ]

    ids = [found[0] for each in (saved, now) if (found := re.search(r"[^:]+-v\d+$", str(each["env"])))]
    if len(set(ids)) > 1:
        raise UsageError("The run trained on {}, not on {}.".format(*ids))
    for name in ("env_kwargs", "wrappers", "atari", "other_servers"):
        if name in saved and name in now and _bearing(saved[name]) != _bearing(now[name]):
            had, have = ("servers had", "these have") if "remote" in now else ("environment had", "this one has")
            raise UsageError(f"The run's {had} {name}={saved[name]!r}, and {have} {now[name]!r}.")
    if telling(saved) != telling(now):
        raise UsageError(
            "The run had {} environments under {}, and these are {} under {}.".format(*telling(saved), *telling(now))
        )


def _bearing(setting: Any) -> Any:
    """An environment's setting, without what cannot change its episodes. `True` means no keywords."""
    if isinstance(setting, dict):
        return {name: value for name, value in setting.items() if name != "render_mode"}
    return {} if setting is None or setting is True else setting


def _device_for(saved: Any) -> str:
    on_gpu = str(saved).startswith("cuda")
    return "auto" if on_gpu and not torch.cuda.is_available() else "cuda" if on_gpu else str(saved)
