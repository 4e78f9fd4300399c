"""An LSTM's recurrence as two operators, so that a program has one step for it and not thousands."""

from typing import Any

import torch
from torch import Tensor

from ppo_lab.compiler.primitives import lstm


class LstmRecurrence(torch.autograd.Function):
    """One layer over sequences that lie end to end, with a row for each sample. `starts` marks each one's first.

    `projected` is the inputs' share of the gates, and `h` and `c` are read at the starts. They get no gradient.
    """

    @staticmethod
    def forward(context: Any, starts: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor) -> Tensor:
        outputs, saved = torch.ops.ppo_lab.lstm_forward(starts, projected, weight, h, c)
        context.save_for_backward(starts, weight, saved)
        return outputs

    @staticmethod
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        starts, weight, saved = context.saved_tensors
        d_gates = torch.ops.ppo_lab.lstm_backward(starts, weight, saved, d_outputs)
        return None, d_gates, d_gates.T @ saved[:, lstm.H_BEFORE], None, None


def _forward(starts: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    outputs, saved = h.new_empty(h.shape), h.new_empty((len(h), lstm.SAVED, h.shape[1]))
    lstm.forward(*_arrays(starts, projected, weight, h, c, outputs, saved))
    return outputs, saved


def _backward(starts: Tensor, weight: Tensor, saved: Tensor, d_outputs: Tensor) -> Tensor:
    d_gates = saved.new_empty((len(saved), 4, saved.shape[2]))
    lstm.backward(*_arrays(starts, weight, saved, d_outputs, d_gates))
    return d_gates.flatten(1)


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


_OPERATORS = torch.library.Library("ppo_lab", "FRAGMENT")
_OPERATORS.define(
    "lstm_forward(Tensor starts, Tensor projected, Tensor weight, Tensor h, Tensor c) -> (Tensor, Tensor)"
)
_OPERATORS.define("lstm_backward(Tensor starts, Tensor weight, Tensor saved, Tensor d_outputs) -> Tensor")
_OPERATORS.impl("lstm_forward", _forward, "CPU")
_OPERATORS.impl("lstm_backward", _backward, "CPU")
