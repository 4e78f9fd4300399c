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


class TrainingCopy:
    """A copy of some weights and of the optimizers' state. Each `save` reuses its memory."""

    def __init__(self) -> None:
        self.tensors = TensorCopy([])
        """The weights come first."""

    def save(self, weights: Iterable[Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._states = {each: {key: dict(state) for key, state in each.state.items()} for each in optimizers}
        states = (state for each in self._states.values() for state in each.values())
        self.tensors.save([*weights, *(v for state in states for v in state.values() if type(v) is Tensor)])

    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        """An optimizer that was not saved loses its state."""
        self.tensors.restore()
        for optimizer in optimizers:
            optimizer.state.clear()
            optimizer.state.update({key: dict(state) for key, state in self._states.get(optimizer, {}).items()})
