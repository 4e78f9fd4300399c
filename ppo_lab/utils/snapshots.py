"""Copies of tensors, random generators and attributes, so that a trial or a failed update can be undone."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lab.utils.attributes import AttributeSnapshot
from ppo_lab.utils.reads import ReadSet

_LAYOUT = attrgetter("shape", "dtype", "device")
# The methods of policies, variants and tensor environments that a trial may run.
_HOOKS = (
    *("forward", "evaluate_actions", "predict_values", "get_distribution", "set_training_mode"),
    *("surrogate", "value_loss", "extra_loss", "extra_value_loss", "advantages", "phases", "after_epoch"),
    *("action_distribution", "state_value", "phase_loss"),
    *("initial_state", "observe", "transition", "action_masks"),
)


class RngState:
    """The state of Python's, NumPy's and torch's global random generators, and of any `others`.

    Other threads may draw from Python's and NumPy's at any time. `owners` are the objects whose code is about to run.
    If they are given, and their code cannot have made a draw, that draw is neither reported nor undone.
    """

    def __init__(
        self, device: torch.device, others: Iterable[torch.Generator] = (), owners: Sequence[object] | None = None
    ) -> None:
        self._others = [(generator, generator.get_state()) for generator in others]
        self._owners = owners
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
        return (random.getstate() != self._python or not same_numpy) and self._owners_may_draw

    def advanced(self) -> bool:
        return self.host_advanced() or not all(map(torch.equal, self._torch, self._torch_states()))

    def others_advanced(self) -> bool:
        return any(not torch.equal(generator.get_state(), state) for generator, state in self._others)

    def restore(self) -> None:
        for generator, state in self._others:
            generator.set_state(state)
        if self._owners is None or self.host_advanced():
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(self._torch[1], self._device)

    @cached_property
    def _owners_may_draw(self) -> bool:
        if self._owners is None or threading.active_count() == 1:
            return True
        return ReadSet(self._owners, _HOOKS, self._device).may_draw_on_host

    def _torch_states(self) -> list[Tensor]:
        on_device = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_device]


class TensorCopy:
    """Copies of some tensors, which can be compared with them and written back to them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.live = list(tensors)
        self.saved = [tensor.detach().clone() for tensor in self.live]

    @torch.no_grad()
    def save(self, tensors: list[Tensor] | None = None) -> None:
        """Copy the same tensors again, or these others. The copies keep their addresses if their shapes allow it."""
        if tensors is not None:
            self.live = tensors
            if list(map(_LAYOUT, tensors)) != list(map(_LAYOUT, self.saved)):
                self.saved = list(map(torch.empty_like, tensors))
        torch._foreach_copy_(self.saved, self.live)

    def restore(self) -> None:
        for live, saved in zip(self.live, self.saved, strict=True):
            live.data.copy_(saved)

    def differs(self) -> bool:
        pairs = zip(self.live, self.saved, strict=True)
        return not all(torch.allclose(live, saved, rtol=0, atol=0, equal_nan=True) for live, saved in pairs)


class WeightsCopy(TensorCopy):
    """A copy of a module's parameters and buffers, with which the module can be run.

    `holders` are other objects whose code runs with it, such as variants. Their tensors are copied and swapped too.
    """

    def __init__(self, root: nn.Module, holders: Sequence[object] = ()) -> None:
        self._modules, self._holders = list(root.modules()), holders
        tables: list[Any] = [table for module in self._modules for table in (module._parameters, module._buffers)]
        self._places = [(table, name, live) for table in tables for name, live in table.items() if live is not None]
        held = [leaf for holder in holders for value in vars(holder).values() for leaf in _changing_tensors(value)]
        super().__init__(dict.fromkeys([*(live for _, _, live in self._places), *held]))
        self.of = dict(zip(self.live, self.saved, strict=True))
        """The copy of each parameter and buffer."""

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """A context in which the module uses the copy, in evaluation mode and without gradients."""
        modes = [module.training for module in self._modules]
        swaps = [(table, name, self.of[live]) for table, name, live in self._places]
        for table in map(vars, self._holders):
            swaps += [(table, name, self._with_copies(each)) for name, each in table.items() if _changing_tensors(each)]
        current = [table[name] for table, name, _ in swaps]
        try:
            for module in self._modules:
                module.training = False
            for table, name, copy in swaps:
                table[name] = copy
            with torch.no_grad():
                yield
        finally:
            for module, mode in zip(self._modules, modes, strict=True):
                module.training = mode
            for (table, name, _), tensor in zip(swaps, current, strict=True):
                table[name] = tensor

    def _with_copies(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_copies(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._with_copies, value))
        return self.of.get(value, value) if isinstance(value, Tensor) else value


def _changing_tensors(value: Any) -> list[Tensor]:
    """The tensors in an attribute that an update may change: its parameters, and the entries of a dict of tensors."""
    if isinstance(value, dict):
        return [each for key, each in value.items() if isinstance(each, Tensor) and not str(key).startswith("local/")]
    return [each for each in (value if type(value) in (list, tuple) else [value]) if isinstance(each, nn.Parameter)]


class Snapshot:
    """A context that afterwards restores the owners' attributes and buffers, `tensors`, and the random generators."""

    def __init__(self, owners: Iterable[object], device: torch.device, tensors: Iterable[Tensor] = ()) -> None:
        owners = list(owners)
        buffers = [buffer for owner in owners if isinstance(owner, nn.Module) for buffer in owner.buffers()]
        self._tensors = TensorCopy([*buffers, *tensors])
        self._attributes = AttributeSnapshot(owners)
        self._rng = RngState(device, self._attributes.torch_generators, owners)

    def changed(self, torch_draws: bool) -> bool:
        """Whether any of that has changed. `torch_draws` says if this thread may have drawn from torch's generators."""
        drawn = self._rng.advanced() if torch_draws else self._rng.host_advanced()
        return self._tensors.differs() or drawn or self._rng.others_advanced() or bool(self._attributes.changed())

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self._attributes.restore()
        self._rng.restore()
        self._tensors.restore()
