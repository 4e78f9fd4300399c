"""Trying code out without leaving a trace."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lab.core.attributes import Attributes
from ppo_lab.core.reads import ReadSet

# The methods of policies, variants and tensor environments that are tried out.
_HOOKS = (
    *("forward", "evaluate_actions", "predict_values", "get_distribution", "set_training_mode"),
    *("surrogate", "value_loss", "extra_loss", "advantages", "phases", "after_epoch"),
    *("initial_state", "observe", "transition"),
)


class Generators:
    """The state of the global random generators, and of any `others`.

    Python's and NumPy's are shared with other threads. If `owners` names the objects whose code is about to run, a
    draw that their code cannot have made is put down to another thread: it is neither reported nor undone.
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

    def take_up(self, saved: dict[str, Any]) -> None:
        """Go on from another process's state. A GPU's generator that it lacks stays as it is."""
        self._python, self._numpy = saved["python"], saved["numpy"]
        self._torch[: len(saved["torch"])] = saved["torch"]
        self.restore()

    def host_advanced(self) -> bool:
        """Whether Python's or NumPy's generator has been drawn from."""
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


class Snapshot:
    """A context that puts back attributes, module buffers, `tensors` and the random generators."""

    def __init__(self, owners: Iterable[object], device: torch.device, tensors: Iterable[Tensor] = ()) -> None:
        owners = list(owners)
        buffers = [buffer for owner in owners if isinstance(owner, nn.Module) for buffer in owner.buffers()]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in (*buffers, *tensors)]
        self._attributes = Attributes(owners)
        self._generators = Generators(device, self._attributes.torch_generators, owners)

    def disturbed(self, torch_draws: bool) -> bool:
        """`torch_draws` says whether this thread may have drawn from torch's generators."""
        drawn = self._generators.advanced() if torch_draws else self._generators.host_advanced()
        written = any(not torch.equal(live, saved) for live, saved in self._tensors)
        return written or drawn or self._generators.others_advanced() or bool(self._attributes.changed())

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self._attributes.restore()
        self._generators.restore()
        for live, saved in self._tensors:
            live.data.copy_(saved)
