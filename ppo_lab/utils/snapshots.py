"""Copies of tensors and of the random generators' states, which can be put back."""

import random
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

_LAYOUT = attrgetter("shape", "dtype", "device")
# Up to so many numbers, the calls for many small tensors cost more than joining them.
_FEW_NUMBERS = 2**18


def same_numbers(one: Tensor, other: Tensor) -> bool:
    """`torch.equal`, except that a NaN equals a NaN."""
    return one.equal(other) or (one.shape == other.shape and one.allclose(other, rtol=0, atol=0, equal_nan=True))


def same_trees(one: Any, other: Any) -> bool:
    """The same for arrays and numbers too, and for dicts of those."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_trees(one[key], other[key]) for key in one)
    return same_numbers(torch.as_tensor(one), torch.as_tensor(other))


class RngState:
    """The state of Python's, NumPy's and torch's global random generators."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = self._torch_states()

    def as_data(self) -> dict[str, Any]:
        return {"python": self._python, "numpy": self._numpy, "torch": self._torch}

    def load(self, saved: dict[str, Any]) -> None:
        """Set the generators to what `as_data` returned, perhaps in another process.

        Without a GPU's state, it stays.
        """
        self._python, self._numpy = saved["python"], saved["numpy"]
        self._torch[: len(saved["torch"])] = saved["torch"]
        self.restore()

    def host_advanced(self) -> bool:
        """Whether anything has drawn from Python's or NumPy's generator."""
        now: Any = np.random.get_state()
        same_numpy = all(np.array_equal(old, new) for old, new in zip(self._numpy[1:], now[1:], strict=True))
        return random.getstate() != self._python or not same_numpy

    def torch_advanced(self) -> bool:
        return not all(map(torch.equal, self._torch, self._torch_states()))

    def restore(self) -> None:
        self.restore_host()
        self.restore_torch()

    def restore_host(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def restore_torch(self) -> None:
        torch.set_rng_state(self._torch[0])
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(self._torch[1], self._device)

    def _torch_states(self) -> list[Tensor]:
        on_device = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_device]


class TensorCopy:
    """Copies of some tensors, which can be compared with them and written back to them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.live = list(tensors)
        self.saved = [tensor.detach().clone() for tensor in self.live]
        self._layouts = list(map(_LAYOUT, self.live))

    @torch.no_grad()
    def save(self, tensors: list[Tensor] | None = None) -> None:
        """Copy the same tensors again, or these others. The copies keep their addresses if their shapes allow it."""
        if tensors is not None:
            self.live = tensors
            if (layouts := list(map(_LAYOUT, tensors))) != self._layouts:
                self.saved, self._layouts = list(map(torch.empty_like, tensors)), layouts
        torch._foreach_copy_(self.saved, self.live)

    def restore(self) -> None:
        for live, saved in zip(self.live, self.saved, strict=True):
            live.data.copy_(saved)

    def differs(self) -> bool:
        return not all(map(same_numbers, self.live, self.saved))


class Joined:
    """Joins the numbers of many tensors in one call. It keeps flat views of them for as long as they stay in place."""

    def __init__(self) -> None:
        self._places: list[int] = []
        self._views: list[Tensor] | None = None

    def __call__(self, tensors: list[Tensor]) -> Tensor | None:
        """A new flat tensor, or None unless they are small, contiguous, of one type and on one device."""
        if (places := [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]) != self._places:
            are_alike = len({(each.dtype, each.device) for each in tensors}) == 1
            can_join = (
                are_alike and sum(places[len(tensors) :]) <= _FEW_NUMBERS and all(map(Tensor.is_contiguous, tensors))
            )
            self._places, self._views = places, [each.detach().view(-1) for each in tensors] if can_join else None
        return None if self._views is None else torch.cat(self._views)


class TrainingCopy:
    """A copy of some weights and of the optimizers' state."""

    def __init__(self) -> None:
        self._joined, self._tensors = Joined(), TensorCopy([])
        self._live: list[Tensor] = []
        self._flat: Tensor | None = None

    def save(self, weights: Iterable[Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._states = {each: (list(each.state), list(map(dict, each.state.values()))) for each in optimizers}
        self._live = list(weights)
        for _, states in self._states.values():
            self._live += [value for state in states for value in state.values() if type(value) is Tensor]
        self._flat = self._joined(self._live)
        if self._flat is None:
            self._tensors.save(self._live)

    def saved(self) -> list[Tensor]:
        """The weights come first."""
        if self._flat is None:
            return self._tensors.saved
        return list(map(Tensor.view_as, self._flat.split(list(map(Tensor.numel, self._live))), self._live))

    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        """An optimizer that was not saved loses its state."""
        for live, saved in zip(self._live, self.saved(), strict=True):
            live.data.copy_(saved)
        for optimizer in optimizers:
            optimizer.state.clear()
            keys, states = self._states.get(optimizer, ((), ()))
            optimizer.state.update(zip(keys, map(dict, states), strict=True))
