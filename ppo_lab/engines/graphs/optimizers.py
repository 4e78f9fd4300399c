"""An optimizer's step in a form that a graph can capture."""

from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppo_lab.engines.optimizer_state import ensure_adam_state, is_plain

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def can_capture(optimizer: Optimizer) -> bool:
    """Whether torch has a fused step for this optimizer. Only those read their learning rate on the device."""
    if not _state_lies_like_parameters(optimizer):
        return False
    if is_plain(optimizer, _ADAMS):
        return True
    # With dampening, SGD's first step differs from one that starts with zero momentum.
    return is_plain(optimizer, [torch.optim.SGD]) and not any(group["dampening"] for group in optimizer.param_groups)


def _state_lies_like_parameters(optimizer: Optimizer) -> bool:
    """Whether each moment has its weight's layout. A fused step pairs their entries by position in memory."""
    return all(
        moment.stride() == parameter.stride()
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, Tensor) and isinstance(state, dict)
        for moment in state.values()
        if type(moment) is Tensor and moment.ndim > 1 and not (moment.is_contiguous() and parameter.is_contiguous())
    )


def cache_key(optimizer: Optimizer) -> list[Any]:
    """Everything about an optimizer that a captured step freezes, which is all but its learning rates."""
    key: list[Any] = [id(optimizer), can_capture(optimizer)]
    for group in optimizer.param_groups:
        key.append(group | {"lr": None, "params": list(map(id, group["params"]))})
    if key[1]:
        state = chain.from_iterable(map(dict.values, optimizer.state.values()))
        key.append([value.data_ptr() for value in state if type(value) is Tensor])
    return key


class FusedOptimizer:
    """A fused, capturable optimizer that shares its parameters and its state with the user's.

    The user's own keeps its flags and its float learning rate, and is the one that is saved.
    """

    def __init__(self, optimizer: Optimizer, stepped: Collection[Tensor], device: torch.device) -> None:
        self._original = optimizer
        self._rates = torch.zeros(len(optimizer.param_groups), dtype=torch.float32, device=device)
        self._followed: list[float] = []
        groups: list[dict[str, Any]] = []
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            parameters = [parameter for parameter in group["params"] if parameter in stepped]
            groups.append(
                group | {"params": parameters, "lr": rate, "fused": True, "foreach": None, "capturable": True}
            )
            for parameter in parameters:
                if isinstance(optimizer, _ADAMS):
                    ensure_adam_state(optimizer, group, parameter)
                elif group["momentum"] and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        fused = type(optimizer)(groups, fused=True)  # type: ignore[call-arg]
        fused.state = optimizer.state
        vars(fused)["_warned_capturable_if_run_uncaptured"] = True  # the warm-up runs it outside a capture
        self.step = fused.step
        states = {each: optimizer.state.get(each, {}) for group in groups for each in group["params"]}
        self._captured_state = {
            parameter: {name: value for name, value in state.items() if isinstance(value, Tensor)}
            for parameter, state in states.items()
            if state
        }

    def follow_state(self) -> None:
        """If the user has cleared or replaced a parameter's state, put the new one at the addresses of the old."""
        for parameter, captured in self._captured_state.items():
            state = self._original.state[parameter]
            if not state:
                state.update({name: tensor.zero_() for name, tensor in captured.items()})
            for name, tensor in captured.items():
                if (new := state.get(name)) is not tensor and isinstance(new, Tensor) and new.shape == tensor.shape:
                    state[name] = tensor.copy_(new)

    def follow_rates(self) -> None:
        rates = [float(group["lr"]) for group in self._original.param_groups]
        if rates != self._followed:
            self._followed = rates
            for slot, rate in zip(self._rates, rates, strict=True):
                slot.fill_(rate)
