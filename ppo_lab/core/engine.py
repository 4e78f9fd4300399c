"""What the five stages ask of an engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ppo_lab.core.batch import Coefficients
from ppo_lab.core.networks import Networks
from ppo_lab.core.phase import Phase
from ppo_lab.core.samples import Rollout, Samples
from ppo_lab.core.simulator import Rig
from ppo_lab.core.trees import Tree

# The first entries of every minibatch's statistics. What a variant logs follows them.
STATS = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction", "loss")
KL, CLIP_FRACTION, LOSS = 3, 4, 5
STAT_OF_TERM = {"surrogate": 0, "value": 1, "entropy": 2}


class Acted(NamedTuple):
    """Fresh arrays, which the caller may keep and change."""

    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray | None = None
    uploaded: Tree = None
    """The engine's copy of the observations on its device, if it is worth keeping. Good until the next call."""


@dataclass(frozen=True, eq=False)
class Job:
    """One phase of one update."""

    phase: Phase
    optimizers: tuple[Optimizer, ...]
    samples: Samples
    coefficients: Coefficients[float]


class Stepper(Protocol):
    names: list[str]
    """The meaning of each entry in the statistics. It grows when a variant logs a new name."""

    def order(self, indices: Any) -> Any:
        """An epoch's sample indices, in the form whose slices `gradient` takes."""

    def gradient(self, indices: Any) -> Any:
        """Compute a minibatch's gradient, and return its statistics as a vector that stays on the device."""

    def grads(self) -> list[Tensor]:
        """That gradient, which may be changed in place."""

    def apply(self) -> None:
        """Clip that gradient and step the optimizers."""

    def finish(self) -> None:
        """End the job. Other code may read the weights and the optimizers' state only after this."""


class Engine(Protocol):
    name: str

    def check(self, stage: str, jobs: Sequence[Job]) -> None:
        """Raise `Unsuited` if this engine cannot run the stage. The jobs hold stand-in data."""

    def check_rig(self, rig: Rig, with_values: bool) -> None:
        """Raise `Unsuited` if it cannot act together with these tensor environments."""

    def roll(self, rig: Rig, with_values: bool) -> None:
        """Act on the rig's observations, and advance it."""

    def start_rollout(self) -> None:
        """Notice what has changed since the last rollout."""

    def act(self, observations: Tree, with_values: bool) -> Acted: ...

    def values(self, observations: Tree) -> Tensor:
        """(n,) values for at most one chunk of observations, given as tensors."""

    def advantages(self, rollout: Rollout) -> Tensor:
        """Generalized advantage estimates, on the rollout's device."""

    def stepper(self, job: Job) -> Stepper: ...


class Team(Protocol):
    """The engines of one model behind one face. Each call goes to the engine chosen for its stage."""

    networks: Networks
    chunk_rows: int
    defers_values: bool
    """Whether an observation may be valued later, and in another batch, than SB3 values it."""

    def refresh(self, policy: Any) -> bool:
        """Choose again if the policy is no longer the one that the engines were chosen for, and say whether so."""

    def stop_deferring(self, reason: str) -> None: ...

    def act(self, observations: Tree) -> Acted: ...

    def roll(self, rig: Rig) -> bool:
        """Returns whether values came with acting."""

    def values(self, observations: Tree) -> Tensor: ...

    def advantages(self, rollout: Rollout) -> tuple[Tensor, Tensor]: ...

    def stepper(self, job: Job) -> Stepper: ...
