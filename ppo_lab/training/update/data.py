"""`Phase.data`: the samples that a phase trains on in place of the rollout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape
from torch import Tensor

from ppo_lab.errors import UsageError, shape_or_type
from ppo_lab.fields import EXTRAS, FIELD_OF, FlatRollout, step_fields
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.training.rollout.device_storage import DeviceStorage
from ppo_lab.utils.trees import Tree, leaves
from ppo_lab.variant.phase import ACTOR_TERMS, Phase


class PhaseData:
    """Checks each phase's data, and copies it to addresses that stay the same, since a captured graph keeps them."""

    def __init__(self) -> None:
        self._storages: dict[str, DeviceStorage] = {}

    def samples(
        self, phase: Phase, networks: ActorCritic, ppos_own_value_loss: bool, clips_values: bool
    ) -> FlatRollout:
        if networks.lstm_state_shape:
            raise UsageError(f"The phase {phase.name!r} has data of its own, which has no sequences for an LSTM.")
        fields, n = _checked(phase, networks)
        if networks.mask_size and "log_probs" in fields and "action_masks" not in fields:
            raise UsageError(
                f'The data of the phase {phase.name!r} has "old_log_prob", so it needs "action_masks" too.'
            )
        wanted = step_fields(networks.policy.action_space)
        missing = frozenset(FIELD_OF.values()) - fields.keys()
        fields |= {name: torch.zeros((n, *wanted[name].shape)) for name in sorted(missing)}
        storage = self._storages.get(phase.name)
        if storage is None or storage.capacity < n or storage.device != networks.device:
            capacity = max(n, 1 if storage is None else 2 * storage.capacity)
            storage = self._storages[phase.name] = DeviceStorage(networks.device, capacity)
        stored = {name: storage.put(field, name) for name, field in fields.items()}
        samples = FlatRollout(stored, np.arange(n), n, ragged=False, missing=missing)
        # A missing field is the user's mistake, which an engine must not meet in the middle of a capture.
        needed = ["actions", "log_probs"] if phase.terms & ACTOR_TERMS else []
        if "value" in phase.terms and ppos_own_value_loss:
            needed += ["returns", "values"] if clips_values else ["returns"]
        for name in [*needed, *(["advantages"] if "surrogate" in phase.terms else [])]:
            samples.require(name)
        return samples


def _checked(phase: Phase, networks: ActorCritic) -> tuple[dict[str, Tree], int]:
    """The data under the names and in the shapes of a `FlatRollout`, and the number of samples."""
    data, policy = phase.data, networks.policy
    if not isinstance(data, Mapping) or "observations" not in data:
        raise UsageError(f'The data of the phase {phase.name!r} must be a dict of tensors with "observations".')
    first = (leaves(data["observations"]) or [None])[0]
    n = len(first) if isinstance(first, Tensor) and first.ndim else 0

    def flat(name: str, given: Any, shape: tuple[int, ...] | None) -> Tensor:
        """Axes of size 1 may be left out or added."""
        fits = isinstance(given, Tensor) and given.shape[:1] == (n,)
        if not fits or (shape is not None and _without_ones(given.shape[1:]) != _without_ones(shape)):
            wanted = ", ".join(map(str, (n or "samples", *(["..."] if shape is None else shape))))
            raise UsageError(
                f"In the data of the phase {phase.name!r}, {name} must be a tensor of shape ({wanted}), not "
                f"{shape_or_type(given)}."
            )
        return given.detach() if shape is None else given.detach().reshape(n, *shape)

    shapes: Any = get_obs_shape(policy.observation_space)
    observed = data["observations"]
    if isinstance(shapes, dict):
        parts = observed if isinstance(observed, Mapping) else {}
        observed = {key: flat(f"observations[{key!r}]", parts.get(key), shape) for key, shape in shapes.items()}
    else:
        observed = flat("observations", observed, shapes)
    fields, layout = {"observations": observed}, step_fields(policy.action_space)
    for name, given in data.items():
        if name in FIELD_OF:
            fields[FIELD_OF[name]] = flat(name, given, layout[FIELD_OF[name]].shape).float()
        elif name == "action_masks" and networks.mask_size:
            fields[name] = flat(name, given, (networks.mask_size,)).bool()
        elif name != "observations":
            fields[f"{EXTRAS}{name}"] = flat(name, given, None)
    if "actions" in fields and isinstance(space := policy.action_space, (spaces.Discrete, spaces.MultiDiscrete)):
        actions, sizes = fields["actions"], space.n if isinstance(space, spaces.Discrete) else space.nvec
        if not ((actions >= 0) & (actions < actions.new_tensor(sizes)) & (actions == actions.round())).all():
            raise UsageError(f"In the data of the phase {phase.name!r}, an action lies outside {space}.")
    return fields, n


def _without_ones(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]
