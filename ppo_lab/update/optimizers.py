"""The optimizers of an update's phases, which persist by name."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor
from torch.optim import Optimizer

from ppo_lab.core.errors import UsageError, describe
from ppo_lab.core.phase import MAIN, Phase


@dataclass
class _Made:
    optimizer: Optimizer
    kind: Any
    kwargs: dict[str, Any]
    parameters: list[Tensor]


class Optimizers:
    """The main phase steps with the policy's own optimizer, whose groups stay as plain SB3 expects to load them.

    A variant's parameters get a companion of the same kind, and every other phase gets its own.
    """

    def __init__(self, policy: ActorCriticPolicy, before_setup: Sequence[Tensor], held: Sequence[Tensor]) -> None:
        """Fits the policy's optimizer to the layers that a variant's `setup` has added and removed.

        `before_setup` are the policy's parameters before that, and `held` those that the variant holds.
        """
        self.critics_by_loss: set[Tensor] = set()
        """What a variant added for its value loss alone. An older file lists these with the actor's."""
        self._made: dict[str, _Made] = {}
        self._loaded: dict[str, dict[str, Any]] = {}
        # How model files without `actor_changes` list parameters: the policy's optimizer lacks the added layers, and
        # a layer that the variant holds too is listed twice.
        self._unfitted, self._held = _parameters_of(policy.optimizer), list(held)
        self._with_repeats = [*policy.parameters(), *held]
        _fit(policy.optimizer, list(policy.parameters()), set(before_setup))

    def for_phase(self, phase: Phase, policy: ActorCriticPolicy, brought: Sequence[Tensor]) -> tuple[Optimizer, ...]:
        """The optimizers, set to the phase's rate. `brought` are the variant's own parameters."""
        kind, kwargs = recipe_of(policy)
        if phase.name != MAIN or phase.optimizer is not kind or phase.optimizer_kwargs != kwargs:
            return self._own(phase.name, phase, list(phase.parameters))
        if phase.learning_rate != float(policy.optimizer.param_groups[0]["lr"]):  # else groups keep their own rates
            update_learning_rate(policy.optimizer, phase.learning_rate)
        of_variant = set(brought)
        if "variant" in self._loaded:
            self._take_up_held_layers(phase, policy.optimizer, of_variant)
        return (policy.optimizer, *self._own("variant", phase, [p for p in phase.parameters if p in of_variant]))

    def made(self) -> list[Optimizer]:
        return [made.optimizer for made in self._made.values()]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return self._loaded | {
            name: {"kind": type(made.optimizer).__name__, "state": made.optimizer.state_dict()}
            for name, made in self._made.items()
        }

    def load_state_dict(self, saved: Mapping[str, dict[str, Any]]) -> None:
        """Each state is taken up when a phase first asks for that optimizer."""
        self._made, self._loaded = {}, dict(saved)

    def fitted_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """A state of the policy's optimizer that was saved without the added layers, as one with them."""
        moments = _moments(saved, self._unfitted)
        if moments is None or list(map(id, self._unfitted)) == list(map(id, _parameters_of(optimizer))):
            return saved
        groups = zip(saved["param_groups"], optimizer.state_dict()["param_groups"], strict=True)
        return {
            "state": _by_position(moments, optimizer),
            "param_groups": [old | {"params": new["params"]} for old, new in groups],
        }

    def _own(self, name: str, phase: Phase, parameters: list[Tensor]) -> tuple[Optimizer, ...]:
        if not parameters:
            return ()
        made = self._made.get(name)
        same_parameters = made is not None and list(map(id, made.parameters)) == list(map(id, parameters))
        if made is None or not same_parameters or (made.kind, made.kwargs) != (phase.optimizer, phase.optimizer_kwargs):
            optimizer = _build(name, phase, parameters)
            if made is not None and made.kind is phase.optimizer:
                optimizer.state.update({p: made.optimizer.state[p] for p in parameters if p in made.optimizer.state})
            self._take_up(name, optimizer, parameters)
            made = self._made[name] = _Made(optimizer, phase.optimizer, dict(phase.optimizer_kwargs), parameters)
        update_learning_rate(made.optimizer, phase.learning_rate)
        return (made.optimizer,)

    def _take_up(self, name: str, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Load the saved moments, if they belong to such an optimizer. Its settings come from the phase."""
        if (saved := self._loaded.get(name)) is None or saved["kind"] != type(optimizer).__name__:
            return
        older = [parameter for parameter in parameters if parameter not in self.critics_by_loss]
        if name == "variant":
            older = [parameter for parameter in self._held if parameter in {*parameters, *self.critics_by_loss}]
        for listed in (parameters, older, self._listed_with_repeats(older)):
            if (moments := _moments(saved["state"], listed)) is not None:
                optimizer.load_state_dict(optimizer.state_dict() | {"state": _by_position(moments, optimizer)})
                del self._loaded[name]
                return

    def _take_up_held_layers(self, phase: Phase, optimizer: Optimizer, of_variant: set[Tensor]) -> None:
        """In an older file, the variant's optimizer has the moments of the policy's layers that the variant holds."""
        saved, held = self._loaded["variant"], set(self._held)
        listed = self._listed_with_repeats([p for p in (*phase.parameters, *self.critics_by_loss) if p in held])
        if of_variant.issuperset(listed) or saved["kind"] != type(optimizer).__name__:
            return
        if (moments := _moments(saved["state"], listed)) is not None:
            merged = _by_position(moments | dict(optimizer.state), optimizer)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": merged})
            own = [p for p in phase.parameters if p in of_variant]
            state = {index: moments[p] for index, p in enumerate(own) if p in moments}
            self._loaded["variant"] = saved | {
                "state": {"state": state, "param_groups": [{"params": [*range(len(own))]}]}
            }

    def _listed_with_repeats(self, parameters: list[Tensor]) -> list[Tensor]:
        wanted = set(parameters)
        return [parameter for parameter in self._with_repeats if parameter in wanted]


def _fit(optimizer: Optimizer, now: list[Tensor], before: set[Tensor]) -> None:
    """New parameters join the first group, in the policy's order. One that `setup` left out on purpose stays out."""
    added, removed = set(now) - before - set(_parameters_of(optimizer)), before - set(now)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in removed]
    if added:
        first, places = optimizer.param_groups[0], {parameter: index for index, parameter in enumerate(now)}
        first["params"] = sorted([*first["params"], *added], key=lambda parameter: places.get(parameter, len(now)))


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _moments(saved: Mapping[str, Any], listed: Sequence[Tensor]) -> dict[Tensor, Any] | None:
    """A saved optimizer's state for each of the parameters that it listed. None if it listed another number."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if len(keys) != len(listed):
        return None
    return {
        parameter: saved["state"][key] for parameter, key in zip(listed, keys, strict=True) if key in saved["state"]
    }


def _by_position(moments: Mapping[Tensor, Any], optimizer: Optimizer) -> dict[int, Any]:
    return {index: moments[each] for index, each in enumerate(_parameters_of(optimizer)) if each in moments}


def recipe_of(policy: ActorCriticPolicy) -> tuple[Any, dict[str, Any]]:
    """The class and keywords that make another optimizer like the policy's."""
    kind = type(policy.optimizer)
    if kind is policy.optimizer_class:
        return kind, policy.optimizer_kwargs
    accepted = inspect.signature(kind).parameters.keys() - {"lr"}  # the user has swapped it
    return kind, {name: value for name, value in policy.optimizer.defaults.items() if name in accepted}


def _build(name: str, phase: Phase, parameters: list[Tensor]) -> Optimizer:
    make: Any = phase.optimizer
    try:
        optimizer = make(parameters, **{**phase.optimizer_kwargs, "lr": abs(phase.learning_rate)})
    except Exception as error:
        raise UsageError(f"Cannot make the {name} optimizer: {describe(error)}") from error
    require_plain_step(name, optimizer)
    return optimizer


def require_plain_step(name: str, optimizer: Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(f"The {name} optimizer must step without a closure, and {type(optimizer).__name__} cannot.")
