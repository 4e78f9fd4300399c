"""A variant's own `action_distribution` and `state_value`, put in the place of the policy's last layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from ppo_lab.errors import UsageError, shape_or_type
from ppo_lab.policy.variant_distribution import VariantDistribution

# A policy has this attribute while `setup` runs, and so has any copy that is made of it then.
AWAITS_HEADS = "_lab_awaits_heads"
_HOOK_OF = {"actor": "action_distribution", "critic": "state_value"}
# The policy's methods, and the heads in which each ends.
_METHODS = {
    "forward": ("actor", "critic"),
    "evaluate_actions": ("actor", "critic"),
    "get_distribution": ("actor",),
    "_predict": ("actor",),
    "predict_values": ("critic",),
}


class Heads:
    """The last step of the actor and of the critic: from a last hidden layer to a distribution, or to values.

    `owners` has the variant behind each hook that is overridden. Without one, the policy's own head serves.
    """

    def __init__(
        self, policy: ActorCriticPolicy, owners: Mapping[str, Any] | None = None, modules: Sequence[nn.Module] = ()
    ) -> None:
        """`modules` are those that the variants hold outside the policy."""
        self.policy, self.owners, self.modules = policy, dict(owners or {}), list(modules)

    @classmethod
    def of(cls, policy: ActorCriticPolicy) -> Heads:
        return vars(policy).get("_lab_heads") or cls(policy)

    def install(self) -> None:
        """Make the policy's own methods use the hooks, so that `predict` and callbacks see the policy that trains."""
        policy, attributes = self.policy, vars(self.policy)
        if "action_distribution" in self.owners:
            if getattr(policy, "use_sde", False):
                raise UsageError(f"{self._who('action_distribution')} takes the place of gSDE. Turn use_sde off.")
            attributes["save"] = DisabledMethod(
                "A file of the policy alone would load without the variant's distribution. Save the model."
            )
        for name in _METHODS:
            if name in attributes:
                raise UsageError(f"A variant with {' or '.join(self.owners)} cannot also replace policy.{name}.")
            attributes[name] = InstalledMethod(self, name)
        attributes["_lab_heads"] = self
        for owner in self.owners.values():
            vars(owner)["_lab_policy"] = policy
        for module in (each for root in self.modules for each in root.modules()):
            if vars(module).pop(AWAITS_HEADS, False):
                self._disable_methods_of(module)

    def _disable_methods_of(self, copy: nn.Module) -> None:
        """A copy that `setup` made of the policy has no hooks, so these methods would give another policy's results."""
        for name, heads in _METHODS.items():
            if hooks := [_HOOK_OF[head] for head in heads if _HOOK_OF[head] in self.owners]:
                vars(copy)[name] = DisabledMethod(
                    f"{name} of a copy of the policy would leave out {self._who(hooks[0])}. Call the copy's layers, "
                    "or a method that does not end in that head."
                )

    def distribution(self, latent: Tensor) -> Distribution:
        if "action_distribution" not in self.owners:
            return self.policy._get_action_dist_from_latent(latent)
        result, who = self._run("action_distribution", latent), self._who("action_distribution")
        return VariantDistribution(result, latent.shape[0], self.policy, who)

    def values(self, latent: Tensor) -> Tensor:
        """Their shape is (n, 1), as `value_net` gives them."""
        if "state_value" not in self.owners:
            return self.policy.value_net(latent)
        values, n = self._run("state_value", latent), len(latent)
        if not isinstance(values, Tensor) or values.shape != (n,) or not values.is_floating_point():
            found = shape_or_type(values)
            raise UsageError(f"{self._who('state_value')} must return floats of shape (n,) = ({n},), not {found}.")
        return values.float()[:, None]

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        """Run one of the policy's methods through these heads. Returns its result, and the latents by head.

        The method runs on a shallow copy of the policy, in which the last layers are ours. The hooks see the original,
        so `policy.value_net` is the plain layer to them.
        """
        latents: dict[str, Tensor] = {}

        def distribution(latent: Tensor) -> Distribution:
            latents["actor"] = latent
            return self.distribution(latent)

        def values(latent: Tensor) -> Tensor:
            latents["critic"] = latent
            return self.values(latent)

        before = {key: value for key, value in vars(self.policy).items() if not isinstance(value, InstalledMethod)}
        before |= {"_get_action_dist_from_latent": distribution, "value_net": values}
        copy = object.__new__(type(self.policy))
        vars(copy).update(before)
        result = getattr(type(copy), name)(copy, *args, **kwargs)
        vars(self.policy).update({key: value for key, value in vars(copy).items() if value is not before.get(key)})
        for head in _METHODS[name]:
            if _HOOK_OF[head] in self.owners:
                self.require_latent(latents, head, name)
        return result, latents

    def require_latent(self, latents: Mapping[str, Tensor], head: str, method: str) -> Tensor:
        if head not in latents:
            layer = "_get_action_dist_from_latent" if head == "actor" else "value_net"
            raise UsageError(
                f"The variant needs the {head}'s last hidden layer, and {type(self.policy).__name__}.{method} does not "
                f"pass one to self.{layer}."
            )
        return latents[head]

    def _run(self, hook: str, latent: Tensor) -> Any:
        """Outside the update, the variants' own layers are in evaluation mode, as the policy's are."""
        layers = [] if self.policy.training else [each for module in self.modules for each in module.modules()]
        training = [layer for layer in layers if layer.training]
        try:
            for layer in training:
                vars(layer)["training"] = False
            return getattr(self.owners[hook], hook)(latent)
        finally:
            for layer in training:
                vars(layer)["training"] = True

    def _who(self, hook: str) -> str:
        return f"{type(self.owners[hook]).__name__}.{hook}"


class InstalledMethod:
    """An attribute of a policy that takes the place of its class's method of this name."""

    def __init__(self, heads: Heads, name: str) -> None:
        self._heads, self._name = heads, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._heads.call(self._name, *args, **kwargs)[0]


class DisabledMethod(InstalledMethod):
    """One that raises this error."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(self._message)
