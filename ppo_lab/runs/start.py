"""Keeps track of where a model's weights came from, so that a fine-tuned run is never taken for one from scratch."""

import os
from contextlib import suppress
from typing import Any

from ppo_lab.runs.config import digest
from ppo_lab.runs.experiment import callback_names, describe_experiment
from ppo_lab.runs.model import WholeModel
from ppo_lab.runs.model_file import ModelExtras, PathOrFile
from ppo_lab.runs.sources import sources_of
from ppo_lab.utils.fingerprints import Fingerprints, hash_of
from ppo_lab.variant.combined import CombinedVariant


class Start:
    """A model's weights when they were last drawn or loaded, and the training that they have had since."""

    def __init__(self, model: WholeModel, path: PathOrFile | None = None, extras: ModelExtras | None = None) -> None:
        """Without the file that they were loaded from, they have just been drawn."""
        self._file: dict[str, Any] | None = None
        if extras is not None:
            name = os.fspath(path) if isinstance(path, (str, os.PathLike)) else str(getattr(path, "name", "a stream"))
            self._file = {"from": name, "seed": None, "experiment": None} | extras.settings.get("lineage", {})
        self._parts, self._updates = _parts_of(model), model._n_updates
        self._edits: dict[str, Any] | None = None  # those before the first training
        self._callbacks: list[str] = []
        self.seed: int | None = None
        """The latest that was given to `set_random_seed` since then."""
        self.arm: str | None = None
        """That of the run which has trained them last, if it was recorded."""

    def note_training(self, model: WholeModel, callback: Any) -> None:
        """Call this as `learn` begins."""
        if self._edits is None:
            self._edits = self._edited(model)
        self._callbacks, self.arm = callback_names(callback), None

    def describe(self, model: WholeModel, variant: CombinedVariant) -> dict[str, Any] | None:
        """The field `started_from` of a run that begins now."""
        found = {"weights": hash_of(_parts_of(model)), "timesteps": int(model.num_timesteps)}
        if model._n_updates != self._updates:
            return {"from": "earlier training"} | found | self.lineage(model, variant)
        if self._file is not None:
            return self._file | found | ({"experiment": None} if self._edited(model) else {})
        # Weights that were drawn differ from seed to seed, so only those that were set count.
        return {"from": "Python", "weights": hash_of(edits)} if (edits := self._edited(model)) else None

    def lineage(self, model: WholeModel, variant: CombinedVariant) -> dict[str, Any]:
        """The `seed` behind the weights as they are, and a hash of the rest of their `experiment`, if known."""
        if model._n_updates == self._updates:
            known = self._file if self._file is not None and not self._edited(model) else {}
            return {"seed": known.get("seed"), "experiment": known.get("experiment")}
        arm = self.arm
        with suppress(Exception):  # the environment may be closed
            arm = arm or self._unrecorded_arm(model, variant)
        seed = None if model.seed is None else int(model.seed)
        return {"seed": seed, "experiment": arm and hash_of([arm, int(model.num_timesteps)])}

    def _unrecorded_arm(self, model: WholeModel, variant: CombinedVariant) -> str:
        now, file = describe_experiment(model, variant, None), self._file or {}
        is_own = file.get("experiment") and file["seed"] == model.seed
        first = file["experiment"] if is_own else file and self._parts
        rest = now.objects, now.env_stack, sources_of(variant.sources, now.modules), self._callbacks, self._edits, first
        return digest(now.settings, [hash_of(rest)])

    def _edited(self, model: WholeModel) -> dict[str, Any]:
        return {name: each for name, each in _parts_of(model).items() if each != self._parts.get(name)}


def _parts_of(model: WholeModel) -> dict[str, Any]:
    prints, optimizer = Fingerprints(), model.policy.optimizer
    tensors = {name: prints.of(value) for name, value in model.policy.state_dict().items()}
    layers = [type(each).__name__ for each in model.policy.modules()]
    frozen = [name for name, each in model.policy.named_parameters() if not each.requires_grad]
    return tensors | {
        "(frozen)": frozen,
        "(layers)": layers,
        "(optimizer)": [type(optimizer).__name__, prints.of(optimizer.defaults)],
    }
