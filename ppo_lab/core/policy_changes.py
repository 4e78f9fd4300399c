"""What a variant's `setup` changes in a policy, which decides what can load the model's file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from ppo_lab.core.inspection import DISTRIBUTION_RESULTS

# The parts of a policy that no action depends on. A shared extractor is also listed under the actor's names.
_NOT_THE_ACTOR = re.compile(
    r"(value_net|vf_features_extractor|predict_values|optimizer\w*"
    r"|mlp_extractor\.(value_net|latent_dim_vf|forward_critic))(\.|$)"
)
_TENSOR_TABLES = ("_parameters", "_buffers")
_UNIMPORTANT = {"training", "_modules", "_non_persistent_buffers_set", *_TENSOR_TABLES, *DISTRIBUTION_RESULTS}


class StockPolicy:
    """A policy as SB3 built it, noted before a variant's `setup` runs."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.tensors: dict[str, Tensor] = policy.state_dict(keep_vars=True)
        self.parameters = list(policy.parameters())
        self.optimizer_state = policy.optimizer.state_dict()
        self._parts = dict(_parts(policy))

    def actor_changes(self, policy: ActorCriticPolicy) -> list[str]:
        """The places where the actor is no longer built as it was, such as "action_dist". New weights are no change."""
        now, before = dict(_parts(policy)), self._parts
        changed = {name for name in now | before if name not in now or name not in before or now[name] != before[name]}
        changed = {name for name in changed if not _NOT_THE_ACTOR.match(name) and not self._is_added(policy, name)}
        return sorted(name for name in changed if name.rpartition(".")[0] not in changed)

    def fits(self, policy: ActorCriticPolicy) -> bool:
        """Whether SB3's policy can load this one's weights and optimizer."""
        shapes = [{name: each.shape for name, each in state.items()} for state in (self.tensors, policy.state_dict())]
        optimizers = self.optimizer_state, policy.optimizer.state_dict()
        groups = [[len(group["params"]) for group in state["param_groups"]] for state in optimizers]
        return shapes[0] == shapes[1] and groups[0] == groups[1] and len([*policy.parameters()]) == len(self.parameters)

    def with_actor_of(self, policy: ActorCriticPolicy) -> dict[str, Any]:
        """What SB3 can load: the trained actor, the critic's layers that SB3 built, and a fresh optimizer."""
        trained = {name: each for name, each in policy.state_dict().items() if not _NOT_THE_ACTOR.match(name)}
        weights = {name: trained.get(name, each).detach() for name, each in self.tensors.items()}
        return {"policy": weights, "policy.optimizer": self.optimizer_state}

    def _is_added(self, policy: ActorCriticPolicy, name: str) -> bool:
        """A new attribute of the policy itself, such as an auxiliary head, is nothing that its methods read."""
        first = name.partition(".")[0]
        return first not in self._parts and not hasattr(type(policy), first)


def _parts(policy: ActorCriticPolicy) -> Iterator[tuple[str, Any]]:
    """The class of each layer and of the distribution, their settings, hooks and replaced methods, and their shapes."""
    owners = [*policy.named_modules(remove_duplicate=False), ("action_dist", policy.action_dist)]
    for name, owner in owners:
        prefix, attributes = f"{name}." if name else "", vars(owner)
        yield name or "__class__", type(owner)
        for key, value in attributes.items():
            if key in ("_forward_hooks", "_forward_pre_hooks"):
                yield prefix + key, len(value)
            elif key not in _UNIMPORTANT and "hook" not in key and value is not policy.action_dist:
                is_plain = isinstance(value, (int, float, str, list, dict, tuple))
                yield prefix + key, repr(value) if is_plain else _Identity(value)
        for table in _TENSOR_TABLES:
            yield from ((prefix + key, getattr(each, "shape", None)) for key, each in attributes.get(table, {}).items())


class _Identity:
    """Equal only for the same object, since `==` on a tensor gives no truth value."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value
