"""The variants of one model, combined into the single set of decisions that training asks for."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import isfunction
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ppo_lab.core.batch import Batch
from ppo_lab.core.catalog import VariantSpec, find_variants
from ppo_lab.core.errors import UsageError, describe
from ppo_lab.core.networks import Networks
from ppo_lab.core.options import instantiate, options_of
from ppo_lab.core.phase import Phase, Update
from ppo_lab.core.policy_changes import StockPolicy
from ppo_lab.core.sandbox import Snapshot
from ppo_lab.core.variant import Variant

if TYPE_CHECKING:
    from stable_baselines3.common.policies import ActorCriticPolicy

_EXCLUSIVE = ("surrogate", "value_loss", "advantages", "policy_defaults", "after_epoch")
_METHODS = (*_EXCLUSIVE, "extra_loss", "phases", "setup")
_TERM_OF = {"surrogate": "surrogate", "value_loss": "value", "extra_loss": "extra"}


class Recipe:
    def __init__(self, spec: VariantSpec, options: Mapping[str, Any] | None) -> None:
        self.found = find_variants(spec)
        self.name = "+".join(found.name for found in self.found)
        if len({found.kind for found in self.found}) < len(self.found):
            raise UsageError(f"The variant {self.name!r} names one part twice.")
        self.parts = instantiate([found.kind for found in self.found], options or {})
        for part in self.parts:
            _refuse_misspelt_methods(part)
        self._owners = {method: [part for part in self.parts if _replaces(part, method)] for method in _METHODS}
        for method in _EXCLUSIVE:
            if len(self._owners[method]) > 1:
                raise UsageError(f"Cannot combine {self.name!r}: more than one part replaces {method}.")
        self.custom_terms = frozenset(term for method, term in _TERM_OF.items() if self.replaces(method))
        self._slots: list[dict[str, Tensor]] = [{} for _ in self.parts]
        self._device = torch.device("cpu")

    def replaces(self, method: str) -> bool:
        return bool(self._owners[method])

    @property
    def is_plain_ppo(self) -> bool:
        return not any(self._owners.values())

    def decider(self, method: str) -> Variant:
        """The part whose `method` counts."""
        return (self._owners[method] or self.parts)[0]

    def options(self) -> dict[str, Any]:
        return {name: getattr(part, name) for part in self.parts for name in options_of(type(part))}

    def setup(self, policy: ActorCriticPolicy) -> None:
        self._device = policy.device
        self._note_members_of(policy)
        self.stock = StockPolicy(policy)
        for part in self.parts:
            try:
                part.setup(policy)
            except Exception as error:
                raise UsageError(f"The setup of the variant {self.name} failed: {describe(error)}") from error
        self.actor_changes = self.stock.actor_changes(policy)
        self.changes_layers = not self.stock.fits(policy)
        self.held_after_setup = self.parameters()
        """The variants' parameters, with those of the layers that they hold and have also put into the policy."""
        self._note_members_of(policy.to(self._device))
        for _, module in self._members(nn.Module):
            module.to(self._device)
        for _, parameter in self._members(nn.Parameter):
            parameter.data = parameter.data.to(self._device)
        self.pin_state()

    def modules(self) -> list[nn.Module]:
        """The modules that the variants brought."""
        return [module for _, module in self._members(nn.Module)]

    def parameters(self) -> tuple[Tensor, ...]:
        tensors = dict.fromkeys(self.tensors().values())
        return tuple(tensor for tensor in tensors if tensor.requires_grad and tensor not in self._policy_tensors)

    def tensors(self) -> dict[str, Tensor]:
        """Everything that is saved, by name."""
        named: dict[str, Tensor] = dict(self._members(nn.Parameter))
        for prefix, module in self._members(nn.Module):
            named |= module.state_dict(prefix=f"{prefix}.", keep_vars=True)
        for part in self.parts:
            named |= {f"{type(part).__name__}.state.{key}": value for key, value in part.state.items()}
        return named

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Take the saved tensors that belong to these variants."""
        current = self.tensors()
        for name, value in saved.items():
            owner, _, key = name.partition(".state.")
            owners = [part for part in self.parts if type(part).__name__ == owner]
            if name in current and current[name].shape == value.shape:
                current[name].data.copy_(value)
            elif owners:  # made or reshaped while training
                owners[0].state[key] = value
            elif name in current:
                raise UsageError(f"The saved {name} has shape {tuple(value.shape)}, not {tuple(current[name].shape)}.")
        self.pin_state()

    def pin_state(self) -> None:
        """Move values newly assigned to `state` into the tensors that held those keys, whose addresses graphs keep."""
        for part, slots in zip(self.parts, self._slots, strict=True):
            for key, value in part.state.items():
                slot = slots.get(key)
                if value is slot:
                    continue
                value = torch.as_tensor(value)
                if slot is not None and (slot.shape, slot.dtype) == (value.shape, value.dtype):
                    with torch.no_grad():
                        slot.copy_(value)
                else:
                    trained = value.is_leaf and value.requires_grad
                    slot = slots[key] = value.detach().to(self._device, copy=True).requires_grad_(trained)
                part.state[key] = slot

    @contextmanager
    def untouched(self, networks: Networks) -> Iterator[None]:
        """Put the variants and the policy back afterwards, gradients included."""
        parameters = [*networks.policy.parameters(), *self.parameters()]
        grads = [parameter.grad for parameter in parameters]
        tensors = [tensor for tensor in self.tensors().values() if tensor not in self._policy_tensors]
        try:
            with Snapshot([networks.policy, *self.parts, *self.modules()], networks.device, tensors):
                yield
        finally:
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad

    def phases(self, first: Phase, update: Update) -> list[Phase]:
        phases = [first]
        for part in self._owners["phases"]:
            phases = part.phases(list(phases), update)
            if not isinstance(phases, (list, tuple)) or not all(isinstance(phase, Phase) for phase in phases):
                raise UsageError(f"{type(part).__name__}.phases must return a list of Phase, not {phases!r}.")
        return list(phases)

    def losses(self, batch: Batch, terms: frozenset[str]) -> dict[str, Tensor]:
        """The unweighted 0-dim losses for `terms`, in SB3's order."""
        losses = {}
        if "surrogate" in terms:
            losses["surrogate"] = -self._mean(self.decider("surrogate").surrogate(batch), "surrogate")
        if "value" in terms:
            losses["value"] = self._mean(self.decider("value_loss").value_loss(batch), "value_loss")
        if "entropy" in terms:
            losses["entropy"] = -batch.entropy.mean()
        if "extra" in terms:
            for part in self._owners["extra_loss"]:
                if (extra := part.extra_loss(batch)) is not None:
                    extra = self._mean(extra, "extra_loss")
                    losses["extra"] = losses["extra"] + extra if "extra" in losses else extra
        return losses

    def _note_members_of(self, policy: ActorCriticPolicy) -> None:
        """What belongs to the policy is trained and saved with it, also if a variant holds it too."""
        self._policy_tensors = set(policy.parameters())
        self._policy_modules = set(policy.modules())

    def _mean(self, loss: object, method: str) -> Tensor:
        if not isinstance(loss, Tensor):
            raise UsageError(f"{method} of the variant {self.name} must return a tensor, not {type(loss).__name__}.")
        if sum(size > 1 for size in loss.shape) > 1:  # the mark of (n, 1) broadcast against (n,)
            raise UsageError(
                f"{method} of the variant {self.name} must return one number per sample or their mean, "
                f"not shape {tuple(loss.shape)}."
            )
        return loss.mean() if loss.ndim else loss

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        for part in self.parts:
            named = {name: value for name, value in vars(part).items() if name != "state"}
            for name, held in list(named.items()):
                items = (
                    held.items()
                    if isinstance(held, dict)
                    else enumerate(held)
                    if isinstance(held, (list, tuple))
                    else ()
                )
                named |= {f"{name}.{key}": value for key, value in items}
            for name, value in named.items():
                if isinstance(value, kind) and value not in self._policy_modules and value not in self._policy_tensors:
                    yield f"{type(part).__name__}.{name}", value


def weighted_sum(losses: Mapping[str, Tensor], batch: Batch) -> Tensor:
    """surrogate + ent_coef entropy + vf_coef value + extra, over the terms present."""
    weights = {"surrogate": None, "entropy": batch.ent_coef, "value": batch.vf_coef, "extra": None}
    terms = [
        losses[term] if weight is None else weight.to(losses[term].dtype) * losses[term]
        for term, weight in weights.items()
        if term in losses
    ]
    return sum(terms[1:], terms[0]) if terms else torch.zeros_like(batch.progress, dtype=torch.float32)


def _replaces(part: Variant, method: str) -> bool:
    return getattr(getattr(part, method), "__func__", None) is not getattr(Variant, method)


def _refuse_misspelt_methods(part: Variant) -> None:
    """A method one slip from a real one, which nothing calls, would leave PPO's own in its place in silence."""
    methods = {name: member for name, member in vars(type(part)).items() if isfunction(member)}
    called = {name for member in methods.values() for name in _names_in(member.__code__)}
    for name in methods.keys() - called - set(_METHODS):
        near = difflib.get_close_matches(name, _METHODS, n=1, cutoff=0.8)
        if near and not name.startswith("_") and not _replaces(part, near[0]):
            raise UsageError(f"{type(part).__name__}.{name} is never called. Did you mean {near[0]!r}?")


def _names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner)),
    ]
