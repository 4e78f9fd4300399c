"""An update is a list of phases. PPO has one, and a variant may change it or add more."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ppo_lab.errors import UsageError, unknown
from ppo_lab.settings.readers import parse_schedule
from ppo_lab.settings.rules import RATE, require
from ppo_lab.settings.schema import check_settings
from ppo_lab.utils.imports import load_object

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

MAIN = "main"
ACTOR_TERMS = frozenset({"surrogate", "entropy"})
TERMS = ACTOR_TERMS | {"value", "extra"}


@dataclass(frozen=True, eq=False)
class Phase:
    """Some epochs of minibatch steps, on some parameters, with some loss terms.

    Change one with `dataclasses.replace`.
    """

    name: str
    """Names the phase's optimizer, which keeps its state between updates. "main" is the policy's own."""
    parameters: tuple[Tensor, ...] = field(repr=False)
    terms: frozenset[str]
    """The loss terms: any of "surrogate", "entropy", "value" and "extra"."""
    learning_rate: float
    n_epochs: int
    batch_size: int
    max_grad_norm: float
    target_kl: float | None
    optimizer: type[Optimizer]
    optimizer_kwargs: Mapping[str, Any]
    clip_apart: tuple[Tensor, ...] = field(default=(), repr=False)
    """Those of the parameters whose gradient is clipped by its own norm, and left out of the others'."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", tuple(self.parameters))
        object.__setattr__(self, "terms", frozenset(self.terms))
        # A variant may give its rate as a tensor. A negative rate is allowed, since SB3's schedules can overshoot.
        object.__setattr__(self, "learning_rate", float(self.learning_rate))
        require("learning_rate", abs(self.learning_rate), RATE)
        check_settings({"batch_size": self.batch_size})
        for term in self.terms - TERMS:
            raise unknown("loss term", term, TERMS)

    def clip_groups(self) -> tuple[list[Tensor], list[Tensor]]:
        """The two sets of parameters whose gradients are clipped separately. The second is usually empty."""
        apart = set(self.clip_apart)
        return [p for p in self.parameters if p not in apart], [p for p in self.parameters if p in apart]

    def with_settings(self, update: Update, **settings: Any) -> Phase:
        """A copy with these settings, which are checked. One that is None is left as it is.

        A learning rate may be a schedule, and an optimizer may be a name. A new class of optimizer does not inherit
        `optimizer_kwargs`.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        if "learning_rate" in given:
            given["learning_rate"] = parse_schedule(given["learning_rate"])
        try:
            check_settings(given)
        except UsageError as error:
            raise UsageError(f"{self.name}_{error}") from None
        if callable(given.get("learning_rate")):
            given["learning_rate"] = given["learning_rate"](update.progress)
        if "optimizer" in given:
            given["optimizer"] = _optimizer_class(given["optimizer"])
            if given["optimizer"] is not self.optimizer:
                given.setdefault("optimizer_kwargs", {})
        return replace(self, **given)


@dataclass(frozen=True, eq=False)
class Update:
    """What `Variant.phases` is told about the coming update."""

    actor_parameters: tuple[Tensor, ...] = field(repr=False)
    """Includes a trunk that the critic shares, and the variant's parameters unless only the value loss uses them."""
    critic_parameters: tuple[Tensor, ...] = field(repr=False)
    progress: float
    """The share of training that remains, from 1 to 0."""


def _optimizer_class(optimizer: Any) -> Any:
    if not isinstance(optimizer, str):
        return optimizer
    if ":" in optimizer or "." in optimizer:
        return load_object(optimizer)
    import torch

    known = {name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name != "Optimizer"}
    for name, kind in known.items():
        if name.lower() == optimizer.lower():
            return kind
    raise unknown("optimizer", optimizer, known)
