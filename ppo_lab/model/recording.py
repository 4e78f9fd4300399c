"""What `learn(run_dir=...)` writes."""

from __future__ import annotations

import inspect
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3 import PPO as SB3PPO
from stable_baselines3.common.type_aliases import GymEnv

from ppo_lab.core.errors import Diverged, TrainingError, UsageError, describe
from ppo_lab.core.ranks import ranks
from ppo_lab.core.settings import OWN_SETTINGS, SCHEDULES, check_settings
from ppo_lab.envs.recipe import as_text, describe_env, recipe_of
from ppo_lab.model.evaluating import Evaluating
from ppo_lab.model.moment import storable, take_moment
from ppo_lab.model.saving import Saving
from ppo_lab.storage.checkpoints import write_checkpoint
from ppo_lab.storage.config import FolderTaken, read_config, require_unused
from ppo_lab.storage.describe import plain, schedule
from ppo_lab.storage.run_folder import RunFolder

RunDir = str | os.PathLike[str] | None

_SB3_SETTINGS = [name for name in inspect.signature(SB3PPO).parameters if name not in ("env", "_init_setup_model")]
_ATTRIBUTES = {"policy": "policy_class", "stats_window_size": "_stats_window_size"}
log = logging.getLogger("ppo_lab")


@dataclass(frozen=True)
class Keeping:
    """The keywords of `learn` that say what a run keeps."""

    checkpoint_seconds: float | None
    checkpoint_steps: int | None
    eval_episodes: int
    eval_every: int | None
    log_interval: int | None
    tb_log_name: str

    def __post_init__(self) -> None:
        check_settings(asdict(self))
        if self.eval_every is not None and not self.eval_episodes:
            raise UsageError("eval_every needs eval_episodes of 1 or more.")

    @property
    def checkpoints(self) -> bool:
        return self.checkpoint_seconds is not None or self.checkpoint_steps is not None


class Recording(Evaluating):
    _run: RunFolder | None = None
    """The folder that is being written."""
    _last_run: RunFolder | None = None
    _moment: dict[str, Any]
    _recorded_env: Callable[[], Any]
    _command: dict[str, Any] | None = None
    """What the command line adds to the config. Its `settings` join the model's."""
    _TRANSIENT = (
        *Evaluating._TRANSIENT,
        "_run",
        "_last_run",
        "_command",
        "_keeping",
        "_eval_env",
        "_moment",
        "_saved_at",
        "_recorded_env",
    )

    def _folder_for(
        self, run_dir: RunDir, reset_num_timesteps: bool, keeping: Keeping, eval_env: GymEnv | None
    ) -> RunFolder | None:
        """A model may carry on in the folder that it last wrote. Any other must be unused. Only rank 0 writes."""
        if run_dir is None and (keeping.eval_every or keeping.checkpoint_steps or eval_env is not None):
            raise UsageError("Checkpoints and evaluations go into a run folder. Pass run_dir too.")
        if keeping.eval_every and (reason := self._why_no_evaluation(eval_env, True)):
            raise UsageError(f"eval_every cannot work: {reason}.")
        if run_dir is None or ranks().rank > 0:
            return None
        if not reset_num_timesteps and self._last_run is not None and self._last_run.path == Path(run_dir).absolute():
            return self._last_run
        require_unused(run_dir)
        return RunFolder(run_dir)

    @contextmanager
    def _recording(
        self, run: RunFolder | None, keeping: Keeping, eval_env: GymEnv | None, callback: Any
    ) -> Iterator[None]:
        if run is None:
            yield
            return
        assert self.env is not None
        with run.held():
            if not run.config:
                self._begin(run, callback)
            elif read_config(run.path)["timesteps"] > self.num_timesteps:
                raise FolderTaken(run.path)  # another process has carried it on
            elif self._recorded_env() is not self.env:  # after `set_env`
                run.config["settings"] |= plain(describe_env(self.env))
            self._recorded_env = weakref.ref(self.env)
            run.config["settings"]["total_timesteps"] = whole_steps(self._total_timesteps)
            run.config |= {"status": "running", "error": None, "evaluation": {}, "recording": plain(asdict(keeping))}
            self._keeping, self._eval_env, self._last_run = keeping, eval_env, run
            with run.recording(self.logger, self.env):
                self._mark(run)
                self._checkpoint(run)
                try:
                    self._run = run
                    yield
                    self._run = None
                    self._finish(run)
                except BaseException as error:
                    self._run = None
                    self._abandon(run, error)
                    raise

    def _begin(self, run: RunFolder, callback: Any) -> None:
        assert self.env is not None
        if self.num_timesteps == 0:
            self._gradient_steps = 0
        command = dict(self._command or {})
        settings = self._resolved_settings(callback) | command.pop("settings", {})
        notes = {"class": plain(type(self)), "directory": os.getcwd()}
        run.begin(settings, self._recipe.found, notes | {"command": command})

    def _end_iteration(self, logged: bool) -> None:
        if (run := self._run) is None:
            return
        keeping, before, now = self._keeping, self._moment["timesteps"], self.num_timesteps

        def passed(every: int | None) -> bool:
            return every is not None and now // every > before // every

        run.after_update(now, logged)
        if passed(keeping.eval_every) and now < self._total_timesteps:
            self._evaluate(run, keeping.eval_episodes, self._eval_env, keep_best=True)
        self._mark(run)
        seconds = keeping.checkpoint_seconds
        if passed(keeping.checkpoint_steps) or (seconds is not None and time.monotonic() - self._saved_at >= seconds):
            self._checkpoint(run)

    def _mark(self, run: RunFolder) -> None:
        """From here on, a checkpoint is of this moment."""
        if self._undo is not None and self._undo.taken_at != self.num_timesteps:
            self._undo.taken_at = None  # it is from before the count was reset
        moment = take_moment(self) if self._keeping.checkpoints else {"timesteps": self.num_timesteps}
        self._moment = moment | {"logs": run.position()}

    def _checkpoint(self, run: RunFolder, **notes: Any) -> None:
        run.flush()
        if self._keeping.checkpoints:
            # A subclass's `save` may expect a path.
            run.write(lambda folder: write_checkpoint(folder, partial(Saving.save, self), storable(self._moment)))
        counts = {"timesteps": int(self.num_timesteps), "gradient_steps": self._gradient_steps}
        assert self.env is not None
        notes["environment"] = as_text(recipe_of(self.env))
        run.note(**counts, seconds=round(run.episodes.seconds, 3), **self._engine_notes(), **notes)
        self._saved_at = time.monotonic()

    def _save_model(self, run: RunFolder) -> None:
        run.write(lambda folder: self.save(folder / "model.zip"))
        run.save_normalizer(self.get_vec_normalize_env())

    def _finish(self, run: RunFolder) -> None:
        """The run counts as ended only once all of it is on disk."""
        self._checkpoint(run)
        self._save_model(run)
        keeping, done = self._keeping, self._moment["timesteps"] >= self._total_timesteps
        found = self._final_evaluation(run, keeping.eval_episodes, self._eval_env, keeping.eval_every is not None)
        run.flush()
        run.note(status="finished" if done else "stopped", evaluation=found)

    def _abandon(self, run: RunFolder, error: BaseException) -> None:
        """Save the last whole iteration. `error` is the one to raise, whatever happens here."""
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        cause = str(error) if isinstance(error, TrainingError) else describe(error)
        notes = {"status": "diverged" if isinstance(error, Diverged) else status, "error": cause}
        if self._undo is not None and (self._undo.taken_at or 0) > self._moment["timesteps"]:
            self._undo.restore(self._all_optimizers())
        try:
            self._checkpoint(run, **notes)
        except Exception as second:
            log.warning("No checkpoint could be written, so the last checkpoint stands: %s", second)
            with suppress(Exception):
                if (run.path / "config.json").exists():
                    run.note(**notes)
        try:
            self._save_model(run)
        except Exception as second:
            log.warning("The model could not be saved: %s", second)

    def _engine_notes(self) -> dict[str, Any]:
        if self._on_sb3s_loop():
            return {"engines": self.engines, "engine_reasons": dict.fromkeys(self.engines, self._buffer_note())}
        team = self._engines()
        return {"engines": team.names, "engine_reasons": dict(team.reasons)}

    def _resolved_options(self) -> dict[str, Any]:
        options = self._recipe.options().items()
        return plain({name: schedule(value) if name.endswith("learning_rate") else value for name, value in options})

    def _resolved_settings(self, callback: Any) -> dict[str, Any]:
        assert self.env is not None
        values = {name: getattr(self, _ATTRIBUTES.get(name, name)) for name in (*_SB3_SETTINGS, *OWN_SETTINGS)}
        aliases = {kind: name for name, kind in self.policy_aliases.items()}
        callbacks = callback if isinstance(callback, list) else [] if callback is None else [callback]
        values |= {
            "policy": aliases.get(self.policy_class, self.policy_class),
            "device": str(self.device),
            "max_mult": float(self.max_mult),
            "variant": self._recipe.name,
            "variant_kwargs": self._resolved_options(),
            "total_timesteps": whole_steps(self._total_timesteps),
            "callback": [each if inspect.isfunction(each) else type(each) for each in callbacks],
        }
        values |= {"ranks": ranks().size} if ranks().size > 1 else {}
        values |= {name: schedule(values[name]) for name in SCHEDULES}
        return plain(describe_env(self.env) | values)


def whole_steps(total: float) -> int:
    """SB3 takes 1e6, and infinity."""
    return math.ceil(min(total, 2**62))
