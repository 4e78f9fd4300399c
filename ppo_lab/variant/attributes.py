"""Saves a variant's plain attributes: those that its hooks have changed since `setup`, and its first arrays."""

import io
import pickle
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from ppo_lab.errors import UsageError, describe
from ppo_lab.utils.snapshots import same_numbers
from ppo_lab.variant.owned import OwnedTensors
from ppo_lab.variant.variant import Variant

Packed = tuple[bytes, list[Tensor]]
"""A pickle, and copies of the tensors that it refers to."""
_SCALARS = (bool, int, float, str, type(None))


class ChangedAttributes:
    """Make it right after `setup`, which runs again when a model is loaded, and so brings back all the rest."""

    def __init__(self, parts: Sequence[Variant], policy: ActorCriticPolicy, owned: OwnedTensors) -> None:
        self._parts, self._policy, self._owned = parts, policy, owned
        self._members = set(owned.members())
        self._values = self._current()
        self._packed = {name: self._pack(value) for name, value in self._values.items()}

    def save(self) -> dict[str, Packed | None]:
        """By "Class.attribute". None stands for a new value that cannot be pickled."""
        found = {}
        for name, value in self._current().items():
            is_same = name in self._values and value is self._values[name]
            if is_same and (type(value) in _SCALARS or isinstance(value, nn.Module) or self._packed[name] is None):
                continue
            if not _are_equal(packed := self._pack(value), self._packed.get(name)):
                found[name] = packed
        return found

    def first_arrays(self) -> dict[str, Packed]:
        """The attributes that held tensors or arrays after `setup`. It may not draw or copy the same ones again."""
        return {name: each for name, each in self._packed.items() if each and (each[1] or b"numpy" in each[0])}

    def use_first_arrays(self, saved: Mapping[str, Packed]) -> None:
        """Call `restore` next."""
        self._packed |= {name: each for name, each in saved.items() if name in self._packed}

    def restore(self, saved: Mapping[str, Packed | None], given: Collection[str] = ()) -> None:
        """Any other attribute goes back to what it was after `setup`, except for the options that were `given` anew."""
        owners = {type(part).__name__: vars(part) for part in self._parts}
        for name, packed in ({each: self._packed.get(each) for each in self.save()} | dict(saved)).items():
            owner, _, attribute = name.partition(".")
            if owner not in owners or attribute in given:
                continue
            if packed is not None:
                owners[owner][attribute] = self._unpack(name, packed, owners[owner].get(attribute))
            elif name not in self._values:
                owners[owner].pop(attribute, None)

    def _current(self) -> dict[str, Any]:
        named = ((f"{type(part).__name__}.{name}", value) for part in self._parts for name, value in vars(part).items())
        return {name: value for name, value in named if not name.endswith(".state")}

    def _saved_elsewhere(self) -> dict[str, Any]:
        """The objects that a pickle only refers to, by name."""
        policy = self._policy
        found = {name: each for name, each in self._owned.members().items() if name in self._members}
        found |= {f"policy.{name}": each for name, each in (*policy.named_modules(), *policy.named_parameters())}
        found |= {name: each for name, each in self._values.items() if isinstance(each, BaseAlgorithm)}
        return found | {"optimizer": policy.optimizer} | {type(part).__name__: part for part in self._parts}

    def _pack(self, value: object, tensors: list[Tensor] | None = None) -> Packed | None:
        """`tensors` gets the live ones."""
        live = [] if tensors is None else tensors
        names = {} if type(value) in _SCALARS else {id(each): name for name, each in self._saved_elsewhere().items()}
        indices: dict[int, int] = {}
        homes = {type(part).__module__: type(part).__name__ for part in self._parts}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, each: Any) -> Any:
                if id(each) in names:
                    return "object", names[id(each)]
                if isinstance(each, Tensor):
                    if (index := indices.setdefault(id(each), len(live))) == len(live):
                        live.append(each)
                    return "tensor", index, type(each) is nn.Parameter, each.is_leaf and each.requires_grad, each.is_cpu
                if isinstance(each, type) and each.__module__ in homes and "<locals>" not in each.__qualname__:
                    return "class", homes[each.__module__], each.__qualname__  # its module has no lasting name
                return None

        try:
            Pickler(file := io.BytesIO()).dump(value)
        except Exception:
            return None
        return file.getvalue(), [each.detach().clone() for each in live]

    def _unpack(self, name: str, packed: Packed, now: object) -> Any:
        """Tensors are filled in place if they fit, since an optimizer may hold them."""
        known, (data, saved), device = self._saved_elsewhere(), packed, self._policy.device
        self._pack(now, live := list[Tensor]())
        fits = [(each.shape, each.dtype) for each in live] == [(each.shape, each.dtype) for each in saved]
        made: dict[int, Tensor] = {}

        def tensor(index: int, is_parameter: bool, is_trained: bool, is_cpu: bool) -> Tensor:
            if fits and (live[index].requires_grad or isinstance(now, Tensor)):
                live[index].data.copy_(saved[index])
                return live[index]
            copy = saved[index].to("cpu" if is_cpu else device, copy=True)
            return made.setdefault(
                index, nn.Parameter(copy, is_trained) if is_parameter else copy.requires_grad_(is_trained)
            )

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                if key[0] == "tensor":
                    return tensor(*key[1:])
                if key[0] == "class":
                    return reduce(getattr, key[2].split("."), sys.modules[type(known[key[1]]).__module__])
                return known[key[1]]

        try:
            return Unpickler(io.BytesIO(data)).load()
        except Exception as error:
            raise UsageError(f"The saved attribute {name} does not fit the variant: {describe(error)}") from error


def _are_equal(one: Packed | None, other: Packed | None) -> bool:
    return one is not None and other is not None and one[0] == other[0] and all(map(same_numbers, one[1], other[1]))
