"""Notices changes to a policy, cheaply enough to be asked after every step that has a callback."""

from collections.abc import Iterable, Mapping
from inspect import isfunction
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from ppo_lab.policy.inspection import DISTRIBUTION_RESULTS, GLOBAL_HOOKS, HOOKS, are_builtin
from ppo_lab.utils.attributes import AttributeSnapshot

_TENSOR_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_WITHOUT_SETTINGS = (nn.Linear, nn.Tanh, nn.ReLU, nn.Sequential, nn.Flatten)


class PolicyChangeDetector:
    """Tells `EngineSelector` whether the policy is still the one for which it chose the engines.

    It sees a tensor that has moved or been frozen, a replaced module, attribute or method, and a new hook. New values
    in the same tensors are no change, since every engine reads those as they are.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        modules = list(policy.modules())
        tables = [getattr(module, name) for module in modules for name in ("_parameters", "_buffers", "_modules")]
        self._filled = [table.values() for table in tables if table]
        hooks = [getattr(module, name) for module in modules for name in HOOKS]
        self._sized = [*tables, *hooks, *GLOBAL_HOOKS, *map(vars, modules)]

        self._attributes: list[tuple[Mapping[str, Any], list[str]]] = [
            (vars(module), _settings(module)) for module in modules if type(module) not in _WITHOUT_SETTINGS
        ]
        # The action distribution is not a module, and a method can be replaced on any class, so watch those too.
        parts: list[Any] = [policy.action_dist, getattr(policy.action_dist, "bijector", None)]
        sampling = [part for part in parts if are_builtin([part])]
        self._attributes += [(vars(part), _settings(part) + _methods(type(part))) for part in sampling]
        classes = {base for part in (*modules, *sampling) for base in type(part).__mro__} - {nn.Module}
        self._attributes += [(vars(kind), names) for kind in classes if (names := _methods(kind))]
        self._deeper = AttributeSnapshot(module for module in modules if not are_builtin([module]))
        self._tensors: list[Tensor] = [*policy.parameters(), *policy.buffers()]
        self._objects, self._numbers = list(self._list_objects()), self._list_numbers()

    def changed(self) -> bool:
        if self._list_numbers() != self._numbers or not all(map(is_, self._list_objects(), self._objects)):
            return True
        return any(not name.endswith(".training") for name in self._deeper.changed())

    def _list_objects(self) -> Iterable[Any]:
        settings = (map(table.get, names) for table, names in self._attributes)
        return chain.from_iterable(chain(self._filled, settings, map(_TENSOR_FLAGS, self._tensors)))

    def _list_numbers(self) -> list[Any]:
        return [*map(len, self._sized), *map(Tensor.data_ptr, self._tensors), *map(Tensor.stride, self._tensors)]


def _settings(part: object) -> list[str]:
    return [
        name
        for name in vars(part)
        if name != "training" and name not in DISTRIBUTION_RESULTS and not name.startswith("_")
    ]


def _methods(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isfunction(member) and not name.startswith("_")]
