"""The rollout as an update sees it: the real one, or the made-up one of a trial."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.errors import NeedsRealData
from ppo_lab.fields import FlatRollout, step_fields
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.policy.sequences import RolloutShape
from ppo_lab.training.rollout.advantages import refresh_advantages
from ppo_lab.training.rollout.buffer import Buffer
from ppo_lab.training.rollout.source import require_unedited, rollout_of
from ppo_lab.utils.trees import Inputs
from ppo_lab.variant.rollout import Rollout

_MADE_UP_SAMPLES = 8


class UpdateRollout(Protocol):
    """What `Updater` needs of a rollout."""

    may_be_edited: bool
    """Whether code of the user's runs during the update."""

    def samples(self) -> FlatRollout:
        """The samples to train on. It is the same object until they change."""

    def follow_edits(self) -> None:
        """Called before each minibatch. If that code has used the buffer, bring those samples up to date in place."""

    def for_variant(self) -> Rollout:
        """The value of `Update.rollout`."""

    def require_unedited(self, hook: str) -> None:
        """Raise if the variant has edited such a copy."""

    def refresh_advantages(self) -> None:
        """Compute the values and the advantages again."""


class CollectedRollout:
    """The rollout in the buffer. If `may_be_edited`, by code of the user's, it is flattened again after an edit."""

    def __init__(self, buffer: Buffer, samples: FlatRollout, engines: EngineSelector, may_be_edited: bool) -> None:
        self._buffer, self._samples, self._engines = buffer, samples, engines
        self.may_be_edited = may_be_edited
        self._checksums = buffer.checksums() if may_be_edited else None
        self._handed_out: list[Rollout] = []  # kept, since the buffer knows only of those that somebody holds
        buffer.was_used = False

    def samples(self) -> FlatRollout:
        if self.may_be_edited and (self._checksums is None or self._buffer.checksums() != self._checksums):
            self._flatten()
        self._buffer.was_used = False
        return self._samples

    def follow_edits(self) -> None:
        if self._buffer.was_used:
            in_use = self._samples
            in_use.fields.update(self.samples().fields)
            self._samples = in_use

    def for_variant(self) -> Rollout:
        self._handed_out.append(rollout := rollout_of(self._buffer, self._engines.networks))
        source: Any = rollout._source
        source.watch(extras=rollout.extras)  # the update has its own copy of them by now
        return rollout

    def require_unedited(self, hook: str) -> None:
        require_unedited(self._buffer, hook)

    def refresh_advantages(self) -> None:
        refresh_advantages(self._buffer, self._engines)
        self._flatten()

    def _flatten(self) -> None:
        self._checksums = self._buffer.checksums()
        self._samples = replace(self._samples, fields=self._buffer.flatten().fields)


class MadeUpRollout:
    """One minibatch of made-up samples. A variant that asks for more has to wait for the first rollout."""

    may_be_edited = False

    def __init__(self, networks: ActorCritic, capacity: int, batch_size: int) -> None:
        n, device = _MADE_UP_SAMPLES, networks.device
        fields = {
            name: torch.zeros((n, *field.shape), dtype=getattr(torch, field.dtype), device=device)
            for name, field in step_fields(networks.policy.action_space).items()
            if field.in_update
        }
        spread = torch.linspace(-1, 1, n, device=device)
        fields |= {"log_probs": fields["log_probs"] - 1, "advantages": spread, "returns": spread}
        inputs = Inputs.of(networks.example_inputs(n))._asdict()
        self._fields = fields | {name: each for name, each in inputs.items() if each is not None}
        self._capacity, self._batch_size = capacity, batch_size
        self._shape = RolloutShape(n, 1, is_full=True) if networks.lstm_state_shape else None

    def samples(self, batch_size: int | None = None) -> FlatRollout:
        indices = np.arange(min(batch_size or self._batch_size, self._capacity)) % _MADE_UP_SAMPLES
        return FlatRollout(self._fields, indices, self._capacity, ragged=False, made_up=True, shape=self._shape)

    def follow_edits(self) -> None:
        raise NeedsRealData

    def require_unedited(self, hook: str) -> None:
        """It hands out no copy."""

    def for_variant(self) -> Rollout:
        raise NeedsRealData

    def refresh_advantages(self) -> None:
        raise NeedsRealData
