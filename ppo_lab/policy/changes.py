"""Finds what a variant's `setup` has changed in a policy. That decides whether plain SB3 can load the model."""

import re
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from ppo_lab.policy.inspection import DISTRIBUTION_RESULTS

# The parts of a policy that no action depends on. A shared extractor is also listed under the actor's names.
_NOT_THE_ACTOR = re.compile(
    r"(value_net|vf_features_extractor|lstm_critic|critic|predict_values|optimizer\w*"
    r"|mlp_extractor\.(value_net|latent_dim_vf|forward_critic))(\.|$)"
)
_TENSOR_TABLES = ("_parameters", "_buffers")
_UNIMPORTANT = {"training", "_modules", "_non_persistent_buffers_set", *_TENSOR_TABLES, *DISTRIBUTION_RESULTS}


class OriginalPolicy:
    """A record of a policy as SB3 built it. `CombinedVariant` makes it before `setup` runs, and compares afterwards."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.tensors: dict[str, Tensor] = policy.state_dict(keep_vars=True)
        self.parameters = list(policy.parameters())
        self.optimizer_state = policy.optimizer.state_dict()
        self._parts = dict(_parts(policy))

    def actor_changes(self, policy: ActorCriticPolicy) -> list[str]:
        """The parts of the actor that are no longer built as they were, such as "action_dist".

        New weights do not count.
        """
        now, before = dict(_parts(policy)), self._parts
        changed = {name for name in now | before if name not in now or name not in before or now[name] != before[name]}
        changed = {name for name in changed if not _NOT_THE_ACTOR.match(name) and not self._is_added(policy, name)}
        return sorted(name for name in changed if name.rpartition(".")[0] not in changed)

    def fits(self, policy: ActorCriticPolicy) -> bool:
        """Whether the original policy could load this one's weights and optimizer state."""
        shapes = [{name: each.shape for name, each in state.items()} for state in (self.tensors, policy.state_dict())]
        optimizers = self.optimizer_state, policy.optimizer.state_dict()
        groups = [[len(group["params"]) for group in state["param_groups"]] for state in optimizers]
        return shapes[0] == shapes[1] and groups[0] == groups[1] and len([*policy.parameters()]) == len(self.parameters)

    def with_actor_of(self, policy: ActorCriticPolicy) -> dict[str, Any]:
        """State dicts that plain SB3 can load: the trained actor, the critic that SB3 built, and a fresh optimizer."""
        trained = {name: each for name, each in policy.state_dict().items() if not _NOT_THE_ACTOR.match(name)}
        weights = {name: trained.get(name, each).detach() for name, each in self.tensors.items()}
        return {"policy": weights, "policy.optimizer": self.optimizer_state}

    def _is_added(self, policy: ActorCriticPolicy, name: str) -> bool:
        """Whether this is in a new attribute of the policy, such as an auxiliary head. SB3's methods never read one."""
        first = name.partition(".")[0]
        return first not in self._parts and not hasattr(type(policy), first)


def layout_of(policy: ActorCriticPolicy) -> set[tuple[str, Any]]:
    """The class of each layer, and the shape of each parameter, with their names."""
    classes = {(name, type(module)) for name, module in policy.named_modules()}
    return classes | {(name, parameter.shape) for name, parameter in policy.named_parameters()}


def _parts(policy: ActorCriticPolicy) -> Iterator[tuple[str, Any]]:
    """By name: each layer's and the distribution's class, attributes and hooks, and their tensors' shapes."""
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
    """Compares an object by identity, since `==` on tensors gives no truth value."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value
