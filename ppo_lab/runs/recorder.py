"""Decides when a run's folder is written: at the start, after each iteration, at the end and after an error."""

import inspect
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from stable_baselines3.common.type_aliases import GymEnv

from ppo_lab.distributed import ranks
from ppo_lab.envs.config import as_text, describe_env, env_config_of
from ppo_lab.errors import Diverged, TrainingError, UsageError, describe
from ppo_lab.policy.building import name_of
from ppo_lab.runs.checkpoints import write_checkpoint
from ppo_lab.runs.config import Folder, FolderTaken, read_config
from ppo_lab.runs.describe import schedule_to_json, to_json
from ppo_lab.runs.diagnosis import diagnose
from ppo_lab.runs.evaluation import evaluate, final_evaluation, why_no_evaluation
from ppo_lab.runs.folder import RunFolder
from ppo_lab.runs.model import WholeModel
from ppo_lab.runs.train_state import TrainState, capture_state, restore_state, storable
from ppo_lab.settings.schema import LAB, SB3, SCHEDULES, check_settings
from ppo_lab.training.trainer import Trainer

# The settings that SB3 keeps in an attribute of another name.
_ATTRIBUTES = {"policy": "policy_class", "stats_window_size": "_stats_window_size"}
log = logging.getLogger("ppo_lab")


@dataclass(frozen=True)
class RunOptions:
    """The keywords of `learn` that `resume` passes again. Its fields are stored under "recording" in config.json."""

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
    def wants_checkpoints(self) -> bool:
        return self.checkpoint_seconds is not None or self.checkpoint_steps is not None

    def check_for(self, model: WholeModel, run_dir: Folder | None, eval_env: GymEnv | None) -> None:
        """Raise if these options cannot work with the other arguments of `learn`."""
        if run_dir is None and (self.eval_every or self.checkpoint_steps or eval_env is not None):
            raise UsageError("Checkpoints and evaluations go into a run folder. Pass run_dir too.")
        if self.eval_every and (reason := why_no_evaluation(model, eval_env, in_mid_run=True)):
            raise UsageError(f"eval_every cannot work: {reason}.")


class RunRecorder:
    """Writes one run's config, checkpoints, evaluations and final model into its `RunFolder`. `learn` drives it."""

    def __init__(
        self,
        folder: RunFolder,
        trainer: Trainer,
        save: Callable[[Any, Any], None],
        engine_notes: Callable[[], Mapping[str, Any]],
        command: Mapping[str, Any],
    ) -> None:
        """`save` writes a model to an open file, which a subclass's own method may not accept."""
        self.folder = folder
        self._trainer, self._variant, self._optimizers = trainer, trainer.variant, trainer.optimizers
        self._save = save
        self._engine_notes = engine_notes
        self._command = command
        self._state: TrainState = {}  # at the end of the last whole iteration

    @contextmanager
    def recording(
        self, model: WholeModel, options: RunOptions, eval_env: GymEnv | None, callback: Any
    ) -> Iterator[None]:
        """The context in which `learn` trains. However it is left, the last whole iteration is saved."""
        assert model.env is not None
        folder, self._options, self._eval_env = self.folder, options, eval_env
        with folder.locked():
            if not folder.config:
                self._begin(model, callback)
            elif read_config(folder.path)["timesteps"] > model.num_timesteps:
                raise FolderTaken(folder.path)  # another process has resumed the run since we last wrote to it
            elif self._env() is not model.env:  # the user has called `set_env`
                folder.config["settings"] |= to_json(describe_env(model.env))
            self._env: Callable[[], Any] = weakref.ref(model.env)
            folder.config["settings"]["total_timesteps"] = whole_steps(model._total_timesteps)
            folder.config |= {
                "status": "running",
                "error": None,
                "diagnosis": None,
                "evaluation": {},
                "recording": to_json(asdict(options)),
            }
            with folder.recording(model.logger, model.env):
                self._capture_state(model)
                self._checkpoint(model)
                try:
                    with self._trainer.collection.logging_to(folder.episodes):
                        yield
                    self._finish(model)
                except BaseException as error:
                    self._save_after_error(model, error)
                    raise

    def end_iteration(self, model: WholeModel, logged: bool) -> None:
        """Write the update's statistics if this iteration is `logged`. Evaluate and checkpoint when they are due."""
        options, before, now = self._options, self._state["timesteps"], model.num_timesteps

        def is_due(every: int | None) -> bool:
            return every is not None and now // every > before // every

        self.folder.after_update(now, logged)
        if is_due(options.eval_every) and now < model._total_timesteps:
            evaluate(model, self._trainer, self.folder, options.eval_episodes, self._eval_env, keep_best=True)
        self._capture_state(model)
        seconds = options.checkpoint_seconds
        if is_due(options.checkpoint_steps) or (seconds is not None and time.monotonic() - self._saved_at >= seconds):
            self._checkpoint(model)

    def restore(self, model: WholeModel, state: TrainState) -> None:
        """Put a freshly loaded model into a checkpoint's state. The folder is not changed yet."""
        restore_state(model, self._trainer, state)
        self._state, self._env = state, weakref.ref(model.env)

    def rewind(self, model: WholeModel) -> None:
        """After `restore`, cut the folder's logs back to that checkpoint, and mark the run as running."""
        self.folder.keep_later_model(model.num_timesteps)
        self.folder.rewind(self._state["logs"], model.num_timesteps)
        self.folder.keep_sources(self._variant.sources)
        self.folder.config["settings"] |= self._variant_settings()
        self.folder.update_config(status="running")

    def _begin(self, model: WholeModel, callback: Any) -> None:
        if model.num_timesteps == 0:
            self._optimizers.gradient_steps = 0
        command = dict(self._command)
        settings = self._resolved_settings(model, callback) | command.pop("settings", {})
        notes = {"class": to_json(type(model)), "directory": os.getcwd(), "command": command}
        self.folder.begin(settings, self._variant.sources, notes)

    def _capture_state(self, model: WholeModel) -> None:
        """Keep the state between two iterations, so that an error in the next one can still write a checkpoint."""
        self._trainer.divergence.forget_update_unless_at(model.num_timesteps)
        state = capture_state(model, self._trainer) if self._options.wants_checkpoints else {}
        self._state = state | {"timesteps": model.num_timesteps, "logs": self.folder.log_position()}

    def _checkpoint(self, model: WholeModel, **notes: Any) -> None:
        """Write a checkpoint if the run keeps any, and bring config.json up to date."""
        assert model.env is not None
        self.folder.flush()
        if self._options.wants_checkpoints:
            save = partial(self._save, model)
            self.folder.write(lambda path: write_checkpoint(path, save, storable(self._state)))
        notes |= {"timesteps": int(model.num_timesteps), "gradient_steps": self._optimizers.gradient_steps}
        notes |= {"seconds": round(self.folder.episodes.seconds, 3), "environment": as_text(env_config_of(model.env))}
        self.folder.update_config(**self._engine_notes(), **notes)
        self._saved_at: float = time.monotonic()

    def _finish(self, model: WholeModel) -> None:
        """The status is written last, so that a run counts as ended only once all of it is on disk."""
        self._checkpoint(model)
        self.folder.save_model(model)
        options, done = self._options, self._state["timesteps"] >= model._total_timesteps
        keep_best = options.eval_every is not None
        result = final_evaluation(model, self._trainer, self.folder, options.eval_episodes, self._eval_env, keep_best)
        self.folder.flush()
        if diagnosis := diagnose(self.folder.path, model.num_timesteps, self._optimizers.updates):
            log.warning(diagnosis)
        self.folder.update_config(status="finished" if done else "stopped", evaluation=result, diagnosis=diagnosis)

    def _save_after_error(self, model: WholeModel, error: BaseException) -> None:
        """Save the last whole iteration. A failure here is only logged, since the user must see `error` itself."""
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        cause = str(error) if isinstance(error, TrainingError) else describe(error)
        notes = {"status": "diverged" if isinstance(error, Diverged) else status, "error": cause}
        self._trainer.divergence.undo_update_after(model, self._state["timesteps"])
        try:
            self._checkpoint(model, **notes)
        except Exception as second:
            log.warning("No checkpoint could be written, so the last checkpoint stands: %s", second)
            with suppress(Exception):
                if (self.folder.path / "config.json").exists():
                    self.folder.update_config(**notes)
        try:
            self.folder.save_model(model)
        except Exception as second:
            log.warning("The model could not be saved: %s", second)

    def _variant_settings(self) -> dict[str, Any]:
        options = self._variant.options().items()
        shown = {name: schedule_to_json(value) if name.endswith("learning_rate") else value for name, value in options}
        return {"variant": self._variant.name, "variant_kwargs": to_json(shown)}

    def _resolved_settings(self, model: WholeModel, callback: Any) -> dict[str, Any]:
        """Every setting of the model and its environment, as JSON."""
        assert model.env is not None
        values = {each.name: getattr(model, _ATTRIBUTES.get(each.name, each.name)) for each in (*SB3, *LAB)}
        aliases = {kind: name for name, kind in model.policy_aliases.items()}
        callbacks = callback if isinstance(callback, list) else [] if callback is None else [callback]
        values |= self._variant_settings() | {
            "policy": aliases.get(model.policy_class) or name_of(model.policy_class),
            "device": str(model.device),
            "max_mult": float(model.max_mult),
            "total_timesteps": whole_steps(model._total_timesteps),
            "callback": [each if inspect.isfunction(each) else type(each) for each in callbacks],
        }
        values |= {"ranks": ranks().size} if ranks().size > 1 else {}
        values |= {name: schedule_to_json(values[name]) for name in SCHEDULES}
        return to_json(describe_env(model.env) | values)


def whole_steps(total: float) -> int:
    """`total_timesteps` as an integer. SB3 also takes 1e6, and infinity."""
    return math.ceil(min(total, 2**62))
