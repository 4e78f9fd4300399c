"""Notes in a run's record what the user changes on the way. Such a run is an experiment of its own."""

import weakref
from copy import deepcopy
from typing import Any

from ppo_lab.envs.config import describe_env
from ppo_lab.runs.config import IGNORED_IN_ARM
from ppo_lab.runs.describe import to_json
from ppo_lab.runs.experiment import Experiment, describe_callbacks, model_settings, own_parts, whole_steps
from ppo_lab.runs.folder import RunFolder
from ppo_lab.runs.model import WholeModel
from ppo_lab.settings.schema import LAB, SB3, SCHEDULES
from ppo_lab.utils.fingerprints import Fingerprints, hash_of
from ppo_lab.variant.combined import CombinedVariant

# `MaskablePPO.learn` sets `action_masks` for as long as it runs.
_COMPARED = {each.name for each in (*SB3, *LAB)} - {*IGNORED_IN_ARM, "action_masks"}


class Changes:
    """Compares each `learn` of a run with how the one before, or a checkpoint, left the model."""

    def __init__(self, folder: RunFolder, variant: CombinedVariant) -> None:
        self._folder, self._variant = folder, variant

    def remember(self, model: WholeModel, callback: Any = None) -> None:
        """What callbacks have changed until now, in the model or in themselves, is part of the experiment."""
        self._settings, self._env = model_settings(model, self._variant), weakref.ref(model.env)
        prints = Fingerprints(own_parts(model), self._folder.shown)
        self._callbacks = None if callback is None else describe_callbacks(prints, callback)

    def compare(self, model: WholeModel, now: Experiment) -> None:
        """Bring the record up to date."""
        assert model.env is not None
        config = self._folder.config
        settings, objects, before = config["settings"], config.get("objects", {}), deepcopy(config)
        changed = [name for name in sorted(_COMPARED) if now.settings[name] != self._settings[name]]
        settings |= {name: now.settings[name] for name in changed}
        if self._env() is not model.env:  # the user has called `set_env`
            settings |= (described := to_json(describe_env(model.env)))
            config |= {"env_stack": now.env_stack} if "env_stack" in config else {}
            is_other = not described.items() <= before["settings"].items()
            changed += ["env"] * (is_other or config.get("env_stack") != before.get("env_stack"))
        called = now.objects.get("callback", [])
        is_alike = "objects" not in config or called in (objects.get("callback", []), self._callbacks)
        if "request" not in config["command"] and not (is_alike and settings["callback"] == now.settings["callback"]):
            changed.append("callback")
            settings["callback"], objects["callback"] = now.settings["callback"], called
        if changed:
            kept = {name: value for name, value in before["settings"].items() if name not in IGNORED_IN_ARM}
            self.note(model, ", ".join(changed), [kept, before.get("objects"), before.get("env_stack")])
        if whole_steps(model._total_timesteps) != settings["total_timesteps"]:
            self.note_new_total(model)

    def note_new_total(self, model: WholeModel) -> None:
        """Schedules run over the total. Without any, a run that is extended is like one that was longer all along."""
        settings = self._folder.config["settings"]
        if any(isinstance(settings.get(name), (str, dict)) for name in SCHEDULES):
            self.note(model, "total_timesteps", settings["total_timesteps"])

    def note(self, model: WholeModel, what: str, before: Any) -> None:
        """`before` is JSON."""
        if model.num_timesteps:
            change = {"step": int(model.num_timesteps), "what": what, "before": hash_of(before)}
            self._folder.config.setdefault("changes", []).append(change)
