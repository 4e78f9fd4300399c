"""Finds out whether the user has customised a policy, by a subclass, a hook or a patched method."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import isfunction, unwrap
from typing import Any

from sb3_contrib.common.maskable import distributions as maskable_distributions
from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common import distributions, policies
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Normal

from ppo_lab.errors import UsageError, is_users_file
from ppo_lab.policy.heads import InstalledMethod
from ppo_lab.policy.hybrid import HybridDistribution

_POLICIES = (
    policies.ActorCriticPolicy,
    policies.ActorCriticCnnPolicy,
    policies.MultiInputActorCriticPolicy,
    maskable.MaskableActorCriticPolicy,
    maskable.MaskableActorCriticCnnPolicy,
    maskable.MaskableMultiInputActorCriticPolicy,
)
_DISTRIBUTIONS = (
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
    distributions.DiagGaussianDistribution,
    distributions.StateDependentNoiseDistribution,
    maskable_distributions.MaskableCategoricalDistribution,
    maskable_distributions.MaskableMultiCategoricalDistribution,
    maskable_distributions.MaskableBernoulliDistribution,
    HybridDistribution,
)
# A subclass of a recurrent policy that overrides none of these only builds other layers.
_RECURRENT_METHODS = (
    *("forward", "evaluate_actions", "get_distribution", "predict_values"),
    *("extract_features", "_process_sequence", "__call__"),
)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# SB3's distributions set these on each forward pass, or when gSDE draws its noise.
DISTRIBUTION_RESULTS = {
    *("distribution", "distributions"),
    *("weights_dist", "exploration_mat", "exploration_matrices", "gaussian_actions"),
}
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def why_custom(policy: policies.ActorCriticPolicy) -> str | None:
    """The reason why this policy can only be called through its own methods.

    None if its layers can be called directly.
    """
    if isinstance(policy, RecurrentActorCriticPolicy):
        if reason := _why_custom_recurrent(policy):
            return reason
    elif type(policy) not in _POLICIES:
        return f"the policy class {type(policy).__name__} is not one of SB3's"
    if type(policy.action_dist) not in _DISTRIBUTIONS:
        return f"the distribution {type(policy.action_dist).__name__} is not one of SB3's"
    if type(policy.mlp_extractor) is not MlpExtractor:
        return f"the mlp_extractor {type(policy.mlp_extractor).__name__} is not SB3's"
    extractors = {policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor}
    if policy.share_features_extractor and len(extractors) > 1:
        return "a shared features extractor was replaced in some places only"
    return why_hooked(policy)


def _why_custom_recurrent(policy: RecurrentActorCriticPolicy) -> str | None:
    for name in _RECURRENT_METHODS:
        if getattr(type(policy), name) is not getattr(RecurrentActorCriticPolicy, name):
            return f"the policy class {type(policy).__name__} overrides {name}"
    for lstm in (policy.lstm_actor, policy.lstm_critic):
        if lstm is not None and type(lstm) is not nn.LSTM:
            return f"the recurrent layer {type(lstm).__name__} is not torch's LSTM"
    return None


def why_hooked(policy: policies.ActorCriticPolicy) -> str | None:
    """The hook or the patched method that this policy runs, if any. A graph would not run it again."""
    for name, module in policy.named_modules():
        if any(getattr(module, hooks) for hooks in HOOKS):
            return f"{name or 'the policy'} has a hook"
    for name, parameter in policy.named_parameters():
        if has_gradient_hook(parameter):
            return f"{name} has a gradient hook"
    if any(GLOBAL_HOOKS):
        return "a global module hook is registered"
    for part in (policy.action_dist, *policy.modules()):
        if method := patched_method(part):
            return f"{type(part).__name__}.{method} was replaced"
    for kind in (Bernoulli, Categorical, Normal):
        if method := _patched_on_class(kind, ("__init__", "sample", "rsample", "log_prob", "entropy")):
            return f"torch's {kind.__name__}.{method} was replaced"
    return None


def has_gradient_hook(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def refuse_lazy_layers(*roots: nn.Module) -> None:
    """The engines need every weight's shape before the first step."""
    for module in (module for root in roots for module in root.modules()):
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            raise UsageError(f"A {type(module).__name__} has no weights yet. Call it once, where you make it.")


def patched_method(instance: object, only: Iterable[str] | None = None) -> str | None:
    """The name of a method that was replaced, on this instance or on a class of torch's or SB3's.

    None if there is none.
    """
    kind = type(instance)
    for name, value in _members(instance, only):
        if isinstance(value, InstalledMethod):
            continue
        if callable(value) and (isfunction(getattr(kind, name, None)) or name == "_compiled_call_impl"):
            return name
    return _patched_on_class(kind, only)


def _patched_on_class(kind: type, only: Iterable[str] | None) -> str | None:
    for base in filter(_from_library, kind.__mro__):
        for name, value in _members(base, only):
            if isfunction(value) and _is_patch(value):
                return name
    return None


@lru_cache(maxsize=4096)
def _is_patch(function: Callable[..., Any]) -> bool:
    """Whether a function is the user's, or wraps one of the user's, as a decorator such as `torch.no_grad` does."""
    return _is_users(unwrap(function, stop=_is_users))


def _members(owner: object, only: Iterable[str] | None) -> Iterable[tuple[str, object]]:
    return vars(owner).items() if only is None else ((name, vars(owner).get(name)) for name in only)


def are_builtin(modules: Iterable[nn.Module]) -> bool:
    """Whether all these modules are of classes from torch, SB3, sb3-contrib or this package."""
    return all(_from_library(type(module)) for module in modules)


def is_library_code(owner: object) -> bool:
    """Whether an object is a module, such as a policy, that runs only torch's and SB3's own code."""
    return isinstance(owner, nn.Module) and are_builtin([*owner.modules(), getattr(owner, "action_dist", owner)])


def _from_library(kind: type) -> bool:
    return kind.__module__.startswith(
        (
            "torch.nn.modules.",
            "torch.optim.",
            "torch.distributions.",
            "stable_baselines3.",
            "sb3_contrib.",
            "ppo_lab.policy.",
        )
    )


def _is_users(function: object) -> bool:
    return isfunction(function) and is_users_file(function.__code__.co_filename)
