"""The weights that an update started with, under which a loss can run the policy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from ppo_lab.utils.snapshots import TensorCopy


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
        self._rnns = [module for module in self._modules if isinstance(module, nn.RNNBase)]
        if self._rnns:  # cuDNN needs an RNN's weights in one block of memory, and a deep copy keeps them so
            self.saved = deepcopy([live.detach() for live in self.live])
        self.of = dict(zip(self.live, self.saved, strict=True))
        """The copy of each parameter and buffer."""

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """A context in which the module uses the copy, in evaluation mode and without gradients."""
        modes = [module.training for module in self._modules]
        swaps: list[tuple[Any, str, Any]] = [(table, name, self.of[live]) for table, name, live in self._places]
        for table in map(vars, self._holders):
            swaps += [(table, name, self._with_copies(each)) for name, each in table.items() if _changing_tensors(each)]
        for rnn in self._rnns:  # if it found other weights than it lists, it would move them all to new memory
            weights = [self.of.get(getattr(rnn, name), getattr(rnn, name)) for name in rnn._flat_weights_names]
            swaps += [(vars(rnn), "_flat_weights", weights), (vars(rnn), "_flat_weight_refs", list(map(ref, weights)))]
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
