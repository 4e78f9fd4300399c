"""The update, described as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ppo_lab.core.errors import UsageError, unknown
from ppo_lab.core.imports import load_object
from ppo_lab.core.schedules import parse_schedule
from ppo_lab.core.settings import RATE, check_settings, require

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

MAIN = "main"
ACTOR_TERMS = frozenset({"surrogate", "entropy"})
TERMS = ACTOR_TERMS | {"value", "extra"}


@dataclass(frozen=True, eq=False)
class Phase:
    """Epochs of minibatch steps on some parameters. Change one with `dataclasses.replace`."""

    name: str
    """Names the optimizer, which persists between updates. "main" is the policy's own."""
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
        # A variant may keep its rate in a tensor. Below 0 it passes, as an overshooting schedule does in SB3.
        object.__setattr__(self, "learning_rate", float(self.learning_rate))
        require("learning_rate", abs(self.learning_rate), RATE)
        check_settings({"batch_size": self.batch_size})
        for term in self.terms - TERMS:
            raise unknown("loss term", term, TERMS)

    def clip_groups(self) -> tuple[list[Tensor], list[Tensor]]:
        apart = set(self.clip_apart)
        return [p for p in self.parameters if p not in apart], [p for p in self.parameters if p in apart]

    def with_settings(self, update: Update, **settings: Any) -> Phase:
        """A copy with settings in the forms that users give them, checked. Those that are None stay as they are.

        A rate may be a schedule, and an optimizer a name. Another class does not inherit `optimizer_kwargs`.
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
    """What `Variant.phases` may want to know."""

    actor_parameters: tuple[Tensor, ...] = field(repr=False)
    """Includes a trunk that the critic shares, and a variant's parameters unless only the value loss uses them."""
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
